#include "plugins/cpu/gemm/kernels.h"

#include <array>
#include <cstring>
#include <utility>

#include "anynpu/types.h"

// As simd/targets.h, plus the target that has AVX-512's bfloat16 dot product.
#define HWY_DISABLED_TARGETS                                                                    \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_NEON | HWY_NEON_BF16 | \
   HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plugins/cpu/gemm/kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "plugins/cpu/gemm/pack-inl.h"
#include "plugins/cpu/gemm/words-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace anynpu::cpu::HWY_NAMESPACE::words {
namespace {

using gemm::kStripRows;
using gemm::kTileRows;
using gemm::PackedBlock;

constexpr bool kHas32Registers = HWY_ARCH_ARM_A64 || HWY_TARGET <= HWY_AVX3;
constexpr int kTileVectors = kHas32Registers ? 4 : 2;
constexpr int64_t kLine = 64;

// The part of a block that stays in registers. Strides of sums count sums, and the others bytes.
struct RegisterTile {
  const std::byte* x;
  const std::byte* w;
  int64_t depth;
  int64_t x_lane_stride;
  int64_t x_depth_stride;
  int64_t w_depth_stride;     // when streaming
  const std::byte* prefetch;  // when not: advances by `prefetch_step` a word
  int64_t prefetch_step;
  const void* carry;  // optional; added to the sums
  int64_t carry_stride;
  void* sums;
  int64_t sums_stride;
};

template <typename W, bool kStreams, int kRows, int kVectors>
void multiply_tile(const RegisterTile& tile) {
  using Sum = W::Sum;
  using Stored = W::Stored;
  const typename W::D d;
  typename W::V sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = hn::Zero(d);

  const std::byte* x = tile.x;
  const auto* w = reinterpret_cast<const Stored*>(tile.w);
  const int64_t w_stride =
      kStreams ? tile.w_depth_stride / sizeof(Stored) : kTileVectors * W::kLanes;
  const std::byte* prefetch = tile.prefetch;
  for (int64_t left = tile.depth; left > 0; --left) {
    typename W::V columns[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      const Stored* from = w + (j * W::kLanes);
      columns[j] = W::across(from, from + w_stride);
      if (kStreams && j * W::kLanes * sizeof(Stored) % kLine == 0) {
        constexpr int64_t kAhead = 8 * kLine / sizeof(Stored);
        hwy::Prefetch(from + kAhead);
        if constexpr (W::kValues == 2) hwy::Prefetch(from + w_stride + kAhead);
      }
    }
    if constexpr (!kStreams) {
      __builtin_prefetch(prefetch, 0, 2);
      prefetch += tile.prefetch_step;
    }
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      Sum word;
      std::memcpy(&word, x + (i * tile.x_lane_stride), sizeof(word));
      const auto row = hn::Set(d, word);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) {
        sums[i][j] = W::Packed::multiply_add(row, columns[j], sums[i][j]);
      }
    }
    x += tile.x_depth_stride;
    w += W::kValues * w_stride;
  }

  const auto* carry = static_cast<const Sum*>(tile.carry);
  const int64_t carry_stride = tile.carry_stride;
  auto* to = static_cast<Sum*>(tile.sums);
  const int64_t to_stride = tile.sums_stride;
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      if (carry != nullptr) {
        sums[i][j] =
            hn::Add(sums[i][j], hn::LoadU(d, carry + (i * carry_stride) + (j * W::kLanes)));
      }
      hn::StoreU(sums[i][j], d, to + (i * to_stride) + (j * W::kLanes));
    }
  }
}

// Indexed by (vectors - 1) * kTileRows + rows - 1. Streaming takes whole strips only.
template <typename W, bool kStreams, size_t... kIndex>
constexpr auto tile_kernels(std::index_sequence<kIndex...> /*indices*/) {
  return std::array{&multiply_tile < W, kStreams, (kIndex % kTileRows) + 1,
                    kStreams ? kTileVectors : (kIndex / kTileRows) + 1 > ...};
}

// finish() for the commonest tile: whole, and with nothing to add.
template <typename W>
HWY_INLINE void round_tile(const typename W::Sum* sums, const Matrix& y, int64_t row, int64_t col) {
  const int64_t stride = y.row_stride;
  auto* to = static_cast<W::Stored*>(y.data) + (row * stride) + col;
#pragma GCC unroll 24
  for (int i = 0; i < kTileRows * kTileVectors; ++i) {
    W::narrow(hn::Load(typename W::D(), sums + (i * W::kLanes)),
              to + (i / kTileVectors * stride) + (i % kTileVectors * W::kLanes));
  }
}

// Whether the bias can be added as if it were the sums of an earlier pass.
template <typename Sum>
bool adds_sums(const Product& p) {
  return p.bias.data != nullptr && p.alpha == 1 && p.beta == 1 && p.bias.col_stride == 1 &&
         p.bias.element_bytes() == sizeof(Sum);
}

template <typename W, bool kStreams>
void multiply_band(const PackedBlock& block, int64_t first_row, int64_t end_row) {
  using Source = std::conditional_t<kStreams, W, typename W::Packed>;
  using Sum = W::Sum;
  constexpr int64_t kCols = kTileVectors * W::kLanes;
  static constexpr auto kKernels =
      tile_kernels<Source, kStreams>(std::make_index_sequence<kTileRows * kTileVectors>());
  const Product* product = block.product;
  const bool is_plain = product != nullptr && product->alpha == 1 && product->bias.data == nullptr;
  const bool carries_bias = product != nullptr && block.is_first && adds_sums<Sum>(*product);
  const bool stores_sums = (is_plain || carries_bias) && product->y.element_bytes() == sizeof(Sum);
  // Where y is dense and narrower than a strip, a row's vectors may run on into rows that are
  // written later.
  const bool spills =
      stores_sums && is_plain && product->y.row_stride == block.cols && block.cols < kCols;
  const int64_t end_of_spills =
      spills ? product->y.rows - block.row - ceil_div(kCols, block.cols) : 0;
  // Each tile of a strip fetches its share of the next strip.
  const int64_t share = (kCols * sizeof(Sum) * kTileRows / (end_row - first_row)) + 1;
  HWY_ALIGN Sum finished[kTileRows * kCols];
  RegisterTile tile{.depth = block.depth,
                    .x_lane_stride = block.x.lane_stride,
                    .x_depth_stride = block.x.depth_stride,
                    .w_depth_stride = block.w.depth_stride,
                    .prefetch_step = std::min(share, kLine),
                    .carry_stride = carries_bias ? product->bias.row_stride : block.sums_stride};

  const std::byte* w = block.w.data;
  for (int64_t j = 0; j < block.cols; j += kCols) {
    const int64_t cols = std::min(kCols, block.cols - j);
    const int64_t vectors = kStreams ? kTileVectors : (cols + W::kLanes - 1) / W::kLanes;
    tile.w = w;
    w += block.w.strip_stride;
    tile.prefetch = j + kCols < block.cols ? w : block.next_w;
    for (int64_t i = first_row; i < end_row; i += kTileRows) {
      const int64_t rows = std::min(kTileRows, end_row - i);
      tile.x = block.x.data + (i / kStripRows * block.x.strip_stride) +
               (i % kStripRows * block.x.lane_stride);
      Sum* carry = static_cast<Sum*>(block.sums);
      if (carry != nullptr) carry += (i * block.sums_stride) + j;
      tile.carry = block.is_first ? nullptr : carry;
      if (product == nullptr) {
        tile.sums = carry;
        tile.sums_stride = block.sums_stride;
      } else if (stores_sums && (cols == vectors * W::kLanes || i + rows <= end_of_spills)) {
        if (carries_bias) tile.carry = product->bias.at(block.row + i, block.col + j);
        tile.sums_stride = product->y.row_stride;
        tile.sums = static_cast<Sum*>(product->y.data) + ((block.row + i) * tile.sums_stride) +
                    block.col + j;
      } else {
        tile.sums = finished;
        tile.sums_stride = kCols;
      }
      kKernels[((vectors - 1) * kTileRows) + rows - 1](tile);
      tile.prefetch += tile.prefetch_step * block.depth;
      if (product == nullptr || tile.sums != finished) continue;
      if (is_plain && rows == kTileRows && cols == kCols) {
        round_tile<W>(finished, product->y, block.row + i, block.col + j);
      } else {
        finish<W>(*product, {finished, kCols, block.row + i, block.col + j, rows, cols});
      }
    }
  }
}

template <typename W, bool kStreams>
void multiply_block(const PackedBlock& block) {
  for (int64_t row = 0; row < block.rows; row += block.band_rows) {
    multiply_band<W, kStreams>(block, row, std::min(row + block.band_rows, block.rows));
  }
}

constexpr int kDotRows = kHas32Registers ? 4 : 2;
constexpr int kDotCols = 4;

// Writes kRows by kDotCols sums; columns past the last repeat it.
template <typename W, int kRows>
void dot_tile(const Product& product, int64_t row, int64_t col, typename W::Sum* to) {
  using Stored = W::Stored;
  constexpr int64_t kStep = W::kLanes * W::kValues;
  const typename W::D d;
  const int64_t x_stride = product.x.row_stride;
  const int64_t w_stride = product.w.col_stride;
  const auto* x = static_cast<const Stored*>(product.x.data) + (row * x_stride);
  const Stored* w[kDotCols];
  typename W::V sums[kRows][kDotCols];
#pragma GCC unroll 4
  for (int j = 0; j < kDotCols; ++j) {
    w[j] = static_cast<const Stored*>(product.w.data) +
           (std::min(col + j, product.w.cols - 1) * w_stride);
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) sums[i][j] = hn::Zero(d);
  }

  const auto step = [&](int64_t k, const auto& load) HWY_ATTR __attribute__((always_inline)) {
    typename W::V rows[kRows];
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) rows[i] = load(x + (i * x_stride) + k);
#pragma GCC unroll 4
    for (int j = 0; j < kDotCols; ++j) {
      const auto column = load(w[j] + k);
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        sums[i][j] = W::Packed::multiply_add(rows[i], column, sums[i][j]);
      }
    }
  };
  const int64_t depth = product.x.cols;
  int64_t k = 0;
  // The hardware's own prefetching does better, once a column is long enough for it to start.
  const bool prefetches = depth * sizeof(Stored) < 4096;
  for (; k + kStep <= depth; k += kStep) {
    if (prefetches) {
#pragma GCC unroll 4
      for (const Stored* column : w) hwy::Prefetch(column + k + (kDotCols * w_stride));
    }
    step(k, [](const Stored* from) HWY_ATTR { return W::along(from); });
  }
  if (k < depth) {
    step(k, [&](const Stored* from) HWY_ATTR {
      Padded<Stored> padded;
      return W::along(padded.load(from, depth - k));
    });
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kDotCols; ++i) {
    to[(i / kDotCols * kColumnStep) + (i % kDotCols)] =
        hn::ReduceSum(d, sums[i / kDotCols][i % kDotCols]);
  }
}

template <typename W, size_t... kIndex>
constexpr auto dot_kernels(std::index_sequence<kIndex...> /*indices*/) {
  return std::array{&dot_tile<W, kIndex + 1>...};
}

template <typename W>
void dot(const Product& product) {
  constexpr int64_t kRows = 16;
  static constexpr auto kKernels = dot_kernels<W>(std::make_index_sequence<kDotRows>());
  HWY_ALIGN typename W::Sum sums[kRows * kColumnStep];
  for (int64_t row = 0; row < product.y.rows; row += kRows) {
    const int64_t rows = std::min(kRows, product.y.rows - row);
    std::fill_n(sums, rows * kColumnStep, 0);
    for (int64_t col = 0; col < product.y.cols; col += kColumnStep) {
      const int64_t cols = std::min(kColumnStep, product.y.cols - col);
      for (int64_t j = 0; j < cols; j += kDotCols) {
        for (int64_t i = 0; i < rows; i += kDotRows) {
          kKernels[std::min<int64_t>(kDotRows, rows - i) - 1](product, row + i, col + j,
                                                              sums + (i * kColumnStep) + j);
        }
      }
      finish<W>(product, {sums, kColumnStep, row, col, rows, cols});
    }
  }
}

template <typename W>
constexpr gemm::Kernels kKernelsOf{
    .strip_cols = kTileVectors * W::kLanes,
    .word_bytes = sizeof(typename W::Sum),
    .values_per_word = W::kValues,
    .stores_words = W::kValues * sizeof(typename W::Stored) == sizeof(typename W::Sum),
    .pack = pack<W>,
    .multiply = multiply_block<W, false>,
    .stream = multiply_block<W, true>,
    .dot = dot<W>,
};

}  // namespace
}  // namespace anynpu::cpu::HWY_NAMESPACE::words

namespace anynpu::cpu::HWY_NAMESPACE {
namespace {

const gemm::Kernels* gemm_kernels(anynpu_dtype dtype) {
  using namespace words;
  if (dtype == ANYNPU_FLOAT16) return &kKernelsOf<Float16>;
  if (dtype == ANYNPU_BFLOAT16) return &kKernelsOf<BFloat16Words>;
  return dtype == ANYNPU_FLOAT32 ? &kKernelsOf<Float32> : &kKernelsOf<Float64>;
}

}  // namespace
}  // namespace anynpu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anynpu::cpu {

HWY_EXPORT(gemm_kernels);

const gemm::Kernels& gemm::kernels_for(anynpu_dtype dtype) {
  return *HWY_DYNAMIC_DISPATCH(gemm_kernels)(dtype);
}

}  // namespace anynpu::cpu
#endif
