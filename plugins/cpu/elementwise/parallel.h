// Shares a range of equal work among threads.
#pragma once

#include <omp.h>

#include <cstdint>
#include <exception>

namespace anynpu::cpu {

// Calls body(begin, end, thread) once for each thread's share of [0, count). `thread` is below
// `threads`. If bodies throw, one of the exceptions is rethrown.
template <typename Body>
void parallel_ranges(int64_t count, int threads, const Body& body) {
  if (threads == 1 || count == 1) return body(int64_t{0}, count, 0);
  std::exception_ptr error;
#pragma omp parallel num_threads(threads)
  try {
    const int thread = omp_get_thread_num();
    const int team = omp_get_num_threads();
    const int64_t begin = count * thread / team;
    const int64_t end = count * (thread + 1) / team;
    if (begin < end) body(begin, end, thread);
  } catch (...) {
#pragma omp critical
    error = std::current_exception();
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace anynpu::cpu
