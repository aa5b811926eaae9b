// The arithmetic of the vendors' RMS norms, on contiguous matrices. Call it from queued work.
#pragma once

#include <cmath>
#include <numeric>

#include "sim_engine/tensor.h"

namespace sim {

inline void rms_norm(const Tensor& x, const Tensor& gamma, double eps, const Tensor& y,
                     const Tensor& rstd) {
  std::vector<double> values = read(x);
  const std::vector<double> scales = read(gamma);
  const auto n = std::ssize(scales);
  std::vector<double> inverses;
  for (auto row = values.begin(); row != values.end(); row += n) {
    const double mean = std::inner_product(row, row + n, row, 0.0) / n;
    inverses.push_back(static_cast<float>(std::pow(mean + eps, -0.5)));
    for (int64_t i = 0; i < n; ++i) row[i] *= inverses.back() * scales[i];
  }
  write(values, y);
  write(inverses, rstd);
}

inline void rms_norm_grad(const Tensor& dy, const Tensor& x, const Tensor& rstd,
                          const Tensor& gamma, const Tensor& dx, const Tensor& dgamma) {
  std::vector<double> grads = read(dy);
  const std::vector<double> values = read(x);
  const std::vector<double> scales = read(gamma);
  const auto n = std::ssize(scales);
  std::vector<double> sums(n);
  for (int64_t start = 0; const double inverse : read(rstd)) {
    double dot = 0;
    for (int64_t i = start; i < start + n; ++i) {
      sums[i - start] += grads[i] * values[i] * inverse;
      grads[i] *= scales[i - start];
      dot += grads[i] * values[i];
    }
    for (int64_t i = start; i < start + n; ++i) {
      grads[i] = (grads[i] * inverse) - (values[i] * std::pow(inverse, 3) * dot / n);
    }
    start += n;
  }
  write(grads, dx);
  write(sums, dgamma);
}

}  // namespace sim
