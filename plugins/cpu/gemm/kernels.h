// The SIMD kernels under the blocked product.
//
// They compute on words: a float32, a float64, or, where the CPU has a dot product for them, two
// bfloat16 values that are neighbours along K. A word is as large as a sum.
#pragma once

#include <cstddef>
#include <cstdint>

#include "plugins/cpu/gemm/matrix.h"

namespace anynpu::cpu::gemm {

// Rows of sums that a kernel keeps in registers.
inline constexpr int64_t kTileRows = 6;
// Rows of x in a packed strip: a multiple of kTileRows and of every vector's lanes.
inline constexpr int64_t kStripRows = 48;

// Words in strips of `width` lanes, with strides in bytes. Lane i at depth d is at
// data + i / width * strip_stride + i % width * lane_stride + d * depth_stride.
struct Strips {
  std::byte* data = nullptr;
  int64_t width = 0;
  int64_t strip_stride = 0;
  int64_t depth_stride = 0;
  int64_t lane_stride = 0;  // read for x only: other lanes are adjacent
};

// One pass over `rows` by `cols` sums, through `depth` words.
struct PackedBlock {
  Strips x;  // lanes are rows
  Strips w;  // lanes are columns; for Kernels::stream, depth counts rows of w
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t depth = 0;
  int64_t band_rows = 0;  // the rows that meet each strip of w in turn; a multiple of kTileRows
  const std::byte* next_w = nullptr;  // the packed strip that is needed after this block's last one

  // Carries sums between passes; rows are padded to whole strips.
  void* sums = nullptr;
  int64_t sums_stride = 0;
  bool is_first = true;
  // In the last pass, the product whose y gets the result, and the block's place in it.
  const Product* product = nullptr;
  int64_t row = 0;
  int64_t col = 0;
};

struct Kernels {
  int64_t strip_cols;  // the width of w's strips; divides kColumnStep
  int64_t word_bytes;
  int64_t values_per_word;
  bool stores_words;  // whether the dtype, where contiguous along K, needs no conversion

  // Packs a matrix whose rows run along K. Fills partial words with zeros.
  void (*pack)(const Matrix& from, const Strips& to);
  void (*multiply)(const PackedBlock& block);
  // As multiply, but reads whole strips and words of a row-major w where it lies.
  void (*stream)(const PackedBlock& block);
  // The whole product as dot products, for x and w that are both contiguous along K.
  void (*dot)(const Product& product);
};

const Kernels& kernels_for(anynpu_dtype dtype);

}  // namespace anynpu::cpu::gemm
