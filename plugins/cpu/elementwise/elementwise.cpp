#include "plugins/cpu/elementwise/elementwise.h"

#include <algorithm>
#include <boost/container/small_vector.hpp>
#include <span>

#include "anynpu/plugin_support.h"
#include "anynpu/types.h"
#include "plugins/cpu/elementwise/cast.h"
#include "plugins/cpu/elementwise/move.h"
#include "plugins/cpu/elementwise/parallel.h"
#include "plugins/cpu/elementwise/tiling.h"
#include "plugins/cpu/simd/reduce.h"

namespace anynpu::cpu {
namespace {

// Less traffic than this is done before a second thread would have started.
constexpr int64_t kParallelBytes = 256 << 10;
// A tile that is staged or transposed stays in the cache.
constexpr int64_t kCachedElements = 4096;
constexpr int64_t kStagingBytes = 256 << 10;
// Shorter rows are gathered, so that the kernel gets a whole tile at once. A row that repeats is
// gathered only once, so that pays for longer rows too.
constexpr int64_t kShortestRow = 80;
constexpr int64_t kShortestRepeatedRow = 1025;

using Pointers = const void* const*;
using Box = Tiling::Box;

int threads_for(std::span<const Tensor> inputs, const Tensor& output, const anynpu_call& call) {
  const size_t bytes = (inputs.size() * size_of(inputs[0].dtype)) + size_of(output.dtype);
  return element_count(output) * bytes < kParallelBytes ? 1 : call.threads;
}

// For work that streams through memory: few tiles, but enough to share evenly.
int64_t streaming_elements(const Tensor& output, int threads) {
  const int64_t count = element_count(output);
  return threads == 1 ? count : round_up(ceil_div(count, 16 * threads), 1024);
}

void move_box(Box from, Box to, Tiling::Tile tile, anynpu_dtype dtype) {
  if (tile.rows * tile.cols < Tiling::kFewElements && tile.layers > tile.rows) {
    std::swap(tile.layers, tile.rows);
    std::swap(from.layer_stride, from.top.row_stride);
    std::swap(to.layer_stride, to.top.row_stride);
  }
  const auto layer_of = [&](const Box& box, int64_t layer) {
    return Plane{advance(box.top.data, dtype, layer * box.layer_stride), box.top.row_stride,
                 box.top.col_stride};
  };
  for (int64_t layer = 0; layer < tile.layers; ++layer) {
    move_plane(layer_of(from, layer), layer_of(to, layer), tile.rows, tile.cols, size_of(dtype));
  }
}

void move(const Tensor& from, const Tensor& to, const anynpu_call& call) {
  if (from.data == to.data && std::ranges::equal(strides_of(from), strides_of(to))) return;
  Tiling tiling({&from, 1}, to);
  const int threads = threads_for({&from, 1}, to, call);
  const bool streams = !tiling.transposes() && tiling.cols() >= 8 &&
                       tiling.rows() * tiling.cols() >= Tiling::kFewElements;
  const int64_t tiles = tiling.cut(streams ? streaming_elements(to, threads) : kCachedElements);
  parallel_ranges(tiles, threads, [&](int64_t begin, int64_t end, int /*thread*/) {
    tiling.walk(begin, end, [&](const Tiling::Tile& tile) {
      move_box(tiling.box(from, tile), tiling.box(to, tile), tile, to.dtype);
    });
  });
}

// Runs kernel(inputs, output, count), which needs contiguous arrays, over strided tensors whose
// rows are contiguous. Each thread has its own copy of the kernel.
template <typename Kernel>
void map_rows(std::span<const Tensor> inputs, const Tensor& output, Tiling& tiling, int threads,
              const Kernel& kernel) {
  const int64_t tiles = tiling.cut(streaming_elements(output, threads));
  parallel_ranges(tiles, threads, [&](int64_t begin, int64_t end, int /*thread*/) {
    boost::container::small_vector<Box, 16> boxes(inputs.size());
    boost::container::small_vector<const void*, 16> sources(inputs.size());
    Kernel run = kernel;
    tiling.walk(begin, end, [&](const Tiling::Tile& tile) {
      for (size_t i = 0; i < inputs.size(); ++i) boxes[i] = tiling.box(inputs[i], tile);
      const Box target = tiling.box(output, tile);
      for (int64_t layer = 0; layer < tile.layers; ++layer) {
        for (int64_t row = 0; row < tile.rows; ++row) {
          const auto start = [&](const Box& box, anynpu_dtype dtype) {
            return advance(box.top.data, dtype,
                           (layer * box.layer_stride) + (row * box.top.row_stride));
          };
          for (size_t i = 0; i < inputs.size(); ++i) sources[i] = start(boxes[i], inputs[i].dtype);
          run(sources.data(), start(target, output.dtype), tile.cols);
        }
      }
    });
  });
}

// What a buffer holds.
struct Staged {
  const void* source = nullptr;
  int64_t layers = 0;
  int64_t rows = 0;
  int64_t cols = 0;

  [[nodiscard]] bool covers(const void* data, const Tiling::Tile& tile) const {
    return data == source && tile.layers <= layers && tile.rows <= rows && tile.cols == cols;
  }
};

// The same for any strides: a tile that is not contiguous goes through a buffer.
template <typename Kernel>
void map_staged(std::span<const Tensor> inputs, const Tensor& output, Tiling& tiling, int threads,
                const anynpu_call& call, const Kernel& kernel) {
  const auto size = static_cast<int64_t>(std::max(size_of(inputs[0].dtype), size_of(output.dtype)));
  const int64_t buffers = std::ssize(inputs) + 1;
  const int64_t elements =
      std::min(element_count(output),
               std::clamp<int64_t>(kStagingBytes / (buffers * size), 64, kCachedElements));
  const int64_t buffer_bytes = round_up(elements * size, 64);
  alignas(64) std::byte small[16 << 10];
  const size_t bytes = threads * buffers * buffer_bytes;
  auto* staging =
      bytes <= sizeof(small) ? small : static_cast<std::byte*>(support::workspace(call, bytes));

  parallel_ranges(tiling.cut(elements), threads, [&](int64_t begin, int64_t end, int thread) {
    boost::container::small_vector<const void*, 16> sources(inputs.size());
    Kernel run = kernel;
    boost::container::small_vector<Staged, 16> staged(inputs.size());
    tiling.walk(begin, end, [&](const Tiling::Tile& tile) {
      const int64_t area = tile.rows * tile.cols;
      const auto contiguous = [&](const Box& box, size_t buffer) {
        if (box.top.col_stride == 1 && (tile.rows == 1 || box.top.row_stride == tile.cols) &&
            (tile.layers == 1 || box.layer_stride == area)) {
          return box;
        }
        return Box{{staging + ((thread * buffers + buffer) * buffer_bytes), tile.cols, 1}, area};
      };
      for (size_t i = 0; i < inputs.size(); ++i) {
        const Box box = tiling.box(inputs[i], tile);
        const Box source = contiguous(box, i);
        // A broadcast input often has the same values for one tile after another.
        if (source.top.data != box.top.data && !staged[i].covers(box.top.data, tile)) {
          staged[i] = {box.top.data, tile.layers, tile.rows, tile.cols};
          move_box(box, source, tile, inputs[i].dtype);
        }
        sources[i] = source.top.data;
      }
      const Box box = tiling.box(output, tile);
      const Box target = contiguous(box, inputs.size());
      run(sources.data(), target.top.data, tile.layers * area);
      if (target.top.data != box.top.data) move_box(target, box, tile, output.dtype);
    });
  });
}

template <typename Kernel>
void map(std::span<const Tensor> inputs, const Tensor& output, const anynpu_call& call,
         const Kernel& kernel) {
  Tiling tiling(inputs, output);
  const int threads = threads_for(inputs, output, call);
  const auto all = [&](const auto& holds) {
    return holds(output) && std::ranges::all_of(inputs, holds);
  };
  const bool repeats_rows = all([&](const Tensor& t) {
    return tiling.row_stride(t) == 0 || tiling.row_stride(t) == tiling.cols();
  });
  const int64_t shortest = repeats_rows && tiling.rows() > 32 ? kShortestRepeatedRow : kShortestRow;
  if (all([&](const Tensor& t) { return tiling.col_stride(t) == 1; }) &&
      (tiling.rows() == 1 || tiling.cols() >= shortest)) {
    map_rows(inputs, output, tiling, threads, kernel);
  } else {
    map_staged(inputs, output, tiling, threads, call, kernel);
  }
}

void copy(const Tensor& from, const Tensor& to, const anynpu_call& call) {
  if (from.dtype == to.dtype) return move(from, to, call);
  map({&from, 1}, to, call, [&](Pointers sources, void* target, int64_t count) {
    cast(sources[0], from.dtype, target, to.dtype, count);
  });
}

void fill(const void* value, const Tensor& to, const anynpu_call& call) {
  Tensor from = to;
  from.data = const_cast<void*>(value);
  std::ranges::fill(from.strides, 0);
  move(from, to, call);
}

void fold(const Op& op, const anynpu_call& call) {
  const Tensor& output = op.outputs[0];
  Reduction reduction{.dtype = op.inputs[0].dtype, .output_dtype = output.dtype, .op = op.reduce};
  if (op.reduce != ANYNPU_AVG) {
    reduction.coefficients = scalars_of(op);
  } else if (op.scalar_count == 1) {
    reduction.divisor = op.scalars[0];
  }
  const boost::container::small_vector<const void*, 16> inputs(op.input_count);
  reduction.inputs = {inputs.data(), inputs.size()};
  map(inputs_of(op), output, call, Reducer(reduction));
}

}  // namespace

bool supports_elementwise(const anynpu_op& op) {
  const anynpu_dtype from = op.inputs[0].dtype;
  const anynpu_dtype to = op.outputs[0].dtype;
  if (op.kind == ANYNPU_OP_COPY) return from == to || (is_castable(from) && is_castable(to));
  if (!is_reducible(from, op.reduce)) return false;
  if (is_integral(from)) return to == from && (op.scalar_count == 0 || op.reduce == ANYNPU_AVG);
  return !is_integral(to) && is_castable(to);
}

bool is_slow_eltwise(const anynpu_op& op) {
  return std::ranges::any_of(inputs_of(op), [](const Tensor& t) {
    if (t.dims < 2 || is_half(t.dtype)) return false;
    const int64_t cols = t.shape[t.dims - 1];
    return t.strides[t.dims - 1] == 1 && t.strides[t.dims - 2] > cols && cols >= 16 && cols < 1024;
  });
}

void elementwise(const anynpu_op& op, const anynpu_call& call) {
  if (element_count(op.outputs[0]) == 0) return;
  if (op.kind == ANYNPU_OP_COPY) return copy(op.inputs[0], op.outputs[0], call);
  if (op.kind == ANYNPU_OP_FILL) return fill(op.value, op.outputs[0], call);
  fold(op, call);
}

}  // namespace anynpu::cpu
