// Cuts an MX matmul into tiles of the output, and chooses the arithmetic for each.
#include "plugins/cpu/mx/matmul.h"

#include <hwy/base.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <limits>
#include <optional>
#include <vector>

#include "anynpu/plugin_support.h"
#include "anynpu/types.h"
#include "plugins/cpu/elementwise/parallel.h"
#include "plugins/cpu/gemm/gemm.h"
#include "plugins/cpu/gemm/onednn.h"
#include "plugins/cpu/mx/codec.h"
#include "plugins/cpu/mx/int8_product.h"
#include "plugins/cpu/simd/reduce.h"

namespace anynpu::cpu {
namespace {

constexpr int64_t kTileRows = 512;
// With a small K most of the work is on the sums, which then have to stay in the L2 cache.
constexpr int64_t kShallowTileRows = 128;
constexpr int64_t kPadding = 2 * kColMultiple;  // of a tile's rows, for whole vectors
constexpr int64_t kTileCols = 8 * kPadding;
constexpr int64_t kParallelProducts = 1 << 19;
constexpr int kExponentSpan = kHighestExponent - kLowestExponent;

bool is_zero(const Blocks& block) {
  const int magnitude = block.is_fp4 ? 0x77 : 0x7F;
  int bits = 0;
  for (int64_t i = 0; i < block.block_bytes(); ++i) bits |= block.data[i];
  return (bits & magnitude) == 0;
}

// The scale that is taken out of each row of a tile.
class Origins {
 public:
  explicit Origins(MxRows& rows) {
    // Scales are nearly always close together, so many rows can share an origin.
    const int64_t group = std::max<int64_t>(16384 / rows.blocks, 8);
    for (int64_t begin = 0; begin < rows.count; begin += group) {
      const int64_t count = std::min(group, rows.count - begin);
      const ByteRange range = range_of(rows.at(begin).scales, count * rows.blocks);
      if (range.highest != kNanScale && range.highest - range.lowest <= kExponentSpan) {
        set(begin, count, range.highest);
        continue;
      }
      for (int64_t row = begin; row < begin + count; ++row) choose(rows.at(row), rows.blocks, row);
    }
    set(rows.count, round_up(rows.count, kPadding) - rows.count, kScaleBias);
    rows.origins = bytes_.data();
  }
  Origins(const Origins&) = delete;
  Origins& operator=(const Origins&) = delete;

  // Whether each row's scales fit the range of relative exponents.
  [[nodiscard]] bool suffice() const { return suffice_; }
  [[nodiscard]] const float* exponents() const { return exponents_.data(); }

 private:
  void choose(const Blocks& blocks, int64_t count, int64_t row) {
    const auto [lowest, highest] = range_of(blocks.scales, count);
    set(row, 1, highest);
    if (highest == kNanScale || highest - lowest <= kExponentSpan) return;
    for (int64_t i = 0; i < count && suffice_; ++i) {
      suffice_ = highest - blocks.scales[i] <= kExponentSpan || is_zero(blocks.from(i));
    }
  }

  void set(int64_t row, int64_t count, int highest) {
    const int origin = highest - kHighestExponent;
    std::fill_n(bytes_.begin() + row, count, origin);
    std::fill_n(exponents_.begin() + row, count,
                highest == kNanScale ? std::numeric_limits<float>::quiet_NaN()
                                     : static_cast<float>(origin - kScaleBias));
  }

  static_assert(kTileRows <= kTileCols);
  std::array<int32_t, kTileCols> bytes_;
  std::array<float, kTileCols> exponents_;
  bool suffice_ = true;
};

// How much of a tile is decoded at a time. The fewer rows a has, the more the time goes into
// reading b, which then comes in long runs and in pieces that stay in the cache.
struct DecodedExtent {
  int64_t blocks;
  int64_t cols;
  int64_t values;

  DecodedExtent(int64_t rows, int64_t all_cols, int64_t all_blocks)
      : blocks(std::min(all_blocks, std::max<int64_t>(1024 / rows, 136))),
        cols(std::min(all_cols, rows <= 12 ? round_up(ceil_div(512, blocks), 4)
                                           : std::min<int64_t>(round_up(rows, 64), 256))),
        values((rows + cols) * blocks * kBlockValues) {}
};

// T is double, or bfloat16's bits for values that are relative to the origins.
template <typename T>
Matrix decode(const MxRows& from, int64_t row, int64_t rows, int64_t block, int64_t blocks, T* to) {
  constexpr bool kExact = std::is_same_v<T, double>;
  const int64_t length = blocks * kBlockValues;
  for (int64_t i = 0; i < rows; ++i) {
    if constexpr (kExact) {
      decode_blocks(from.at(row + i, block), to + (i * length), blocks);
    } else {
      decode_relative(from.at(row + i, block), from.origins[row + i], to + (i * length), blocks,
                      from.blocks);
    }
  }
  return dense_matrix(to, kExact ? ANYNPU_FLOAT64 : ANYNPU_BFLOAT16, rows, length);
}

template <typename T>
void multiply_decoded(const MxRows& a, const MxRows& b, const DecodedExtent& extent,
                      const Matrix& sums, T* scratch) {
  for (int64_t block = 0; block < a.blocks; block += extent.blocks) {
    const int64_t blocks = std::min(extent.blocks, a.blocks - block);
    const Matrix x = decode(a, 0, a.count, block, blocks, scratch);
    for (int64_t col = 0; col < b.count; col += extent.cols) {
      const Matrix y = sums.block(0, col, a.count, std::min(extent.cols, b.count - col));
      const Matrix w = decode(b, col, y.cols, block, blocks, scratch + (x.rows * x.cols));
      multiply({.x = x, .w = w.transposed(), .y = y, .bias = block == 0 ? Matrix() : y}, 1);
    }
  }
}

// For scales so far apart that only float64 holds their products.
void multiply_exactly(const MxRows& a, const MxRows& b, const float* bias, const Matrix& y) {
  const DecodedExtent extent(a.count, b.count, a.blocks);
  std::vector<double> scratch(extent.values);
  std::vector<double> sums(a.count * b.count);
  multiply_decoded(a, b, extent, dense_matrix(sums.data(), ANYNPU_FLOAT64, a.count, b.count),
                   scratch.data());
  for (int64_t row = 0; row < a.count; ++row) {
    double* values = &sums[row * b.count];
    for (int64_t col = 0; col < b.count; ++col) values[col] += bias[col];
    convert(values, ANYNPU_FLOAT64, y.at(row, 0), y.dtype, b.count);
  }
}

// AMX multiplies bfloat16 several times as fast as the vector units multiply int8.
bool runs_on_matrix_unit(int64_t rows, const DecodedExtent& extent, void* sums) {
  const int64_t depth = extent.blocks * kBlockValues;
  const Matrix y = dense_matrix(sums, ANYNPU_FLOAT32, rows, extent.cols);
  const Matrix w = dense_matrix(nullptr, ANYNPU_BFLOAT16, extent.cols, depth).transposed();
  return HWY_ARCH_X86 &&
         gemm::suits_onednn(
             {.x = dense_matrix(nullptr, ANYNPU_BFLOAT16, rows, depth), .w = w, .y = y, .bias = y});
}

// One thread's memory.
struct Scratch {
  float* sums;
  int64_t row_stride;
  void* operands;
  std::optional<DecodedExtent> decoded;  // empty for int8 arithmetic
};

void multiply_tile(MxRows a, MxRows b, const float* bias, const Matrix& y, const Scratch& scratch) {
  const Origins a_origins(a);
  const Origins b_origins(b);
  if (!a_origins.suffice() || !b_origins.suffice()) return multiply_exactly(a, b, bias, y);
  if (!scratch.decoded) {
    multiply_int8(a, b, scratch.sums, scratch.row_stride, scratch.operands);
  } else {
    multiply_decoded(a, b, *scratch.decoded,
                     {scratch.sums, ANYNPU_FLOAT32, a.count, b.count, scratch.row_stride},
                     static_cast<uint16_t*>(scratch.operands));
  }
  for (int64_t row = 0; row < a.count; ++row) {
    finish_row({scratch.sums + (row * scratch.row_stride), a_origins.exponents()[row],
                b_origins.exponents(), bias},
               y.at(row, 0), y.dtype, b.count);
  }
}

// The length of at least `pieces` nearly equal pieces.
int64_t piece_length(int64_t length, int64_t pieces, int64_t multiple) {
  return round_up(ceil_div(length, pieces), multiple);
}

}  // namespace

void mx_matmul(const anynpu_op& op, const anynpu_call& call) {
  const Matrix y = matrix_of(op.outputs[0]);
  const int64_t blocks = op.inputs[1].shape[1];
  const MxRows a{{op.inputs[0], op.inputs[1]}, y.rows, blocks};
  const MxRows b{{op.inputs[2], op.inputs[3]}, y.cols, blocks};
  const auto* bias = bias_of(op) != nullptr ? static_cast<float*>(bias_of(op)->data) : nullptr;

  if (blocks == 0) {
    const std::vector<float> zeros(y.cols);
    for (int64_t row = 0; row < y.rows; ++row) {
      convert(bias != nullptr ? bias : zeros.data(), ANYNPU_FLOAT32, y.at(row, 0), y.dtype, y.cols);
    }
    return;
  }

  const int64_t products = std::max<int64_t>(y.rows, 4) * y.cols * blocks * kBlockValues;
  const int threads = products < kParallelProducts ? 1 : call.threads;
  // Equal tiles, in a number that the threads share evenly where the shape allows.
  int64_t row_tiles = ceil_div(y.rows, blocks <= 8 ? kShallowTileRows : kTileRows);
  int64_t col_tiles = ceil_div(y.cols, kTileCols);
  while (row_tiles * col_tiles % threads != 0 && row_tiles * col_tiles < 8 * threads) {
    ++(y.rows / row_tiles > y.cols / col_tiles ? row_tiles : col_tiles);
  }
  const int64_t height = piece_length(y.rows, row_tiles, kRowMultiple);
  const int64_t width = piece_length(y.cols, col_tiles, kColMultiple);
  row_tiles = ceil_div(y.rows, height);
  const int64_t tiles = row_tiles * ceil_div(y.cols, width);

  // An odd number of cache lines, so that the rows of the sums use all cache sets.
  const int64_t row_stride = round_up(width, 32) + 16;
  const size_t sum_bytes = height * row_stride * sizeof(float);
  std::optional<DecodedExtent> decoded(std::in_place, height, width, blocks);
  if (a.first.is_fp4 && b.first.is_fp4 && !runs_on_matrix_unit(height, *decoded, y.data)) {
    decoded.reset();
  }
  const size_t operand_bytes =
      decoded ? decoded->values * sizeof(uint16_t) : int8_scratch_bytes(height, blocks);
  const int64_t workers = std::min<int64_t>(threads, tiles);
  auto* memory =
      static_cast<std::byte*>(support::workspace(call, workers * (sum_bytes + operand_bytes)));

  std::atomic<int64_t> next = 0;
  parallel_ranges(workers, threads, [&](int64_t worker, int64_t /*end*/, int /*thread*/) {
    std::byte* own = memory + (worker * (sum_bytes + operand_bytes));
    const Scratch scratch{reinterpret_cast<float*>(own), row_stride, own + sum_bytes, decoded};
    for (int64_t tile = next++; tile < tiles; tile = next++) {
      const int64_t row = tile % row_tiles * height;
      const int64_t col = tile / row_tiles * width;
      const Matrix part =
          y.block(row, col, std::min(height, y.rows - row), std::min(width, y.cols - col));
      std::array<float, kTileCols> padded_bias{};
      if (bias != nullptr) std::copy_n(bias + col, part.cols, padded_bias.begin());
      multiply_tile({a.at(row), part.rows, blocks}, {b.at(col), part.cols, blocks},
                    padded_bias.data(), part, scratch);
    }
  });
}

}  // namespace anynpu::cpu
