#include "plugins/cpu/gemm/blocked.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

#include "anynpu/types.h"
#include "plugins/cpu/gemm/kernels.h"
#include "plugins/cpu/gemm/parts.h"

namespace anynpu::cpu::gemm {
namespace {

// With up to this many rows of x, packing w would not pay for itself. Pairs halve the limit.
constexpr int64_t kStreamedRows = 28;
// The same for a last, partial strip of w, which streams at the cost of a whole one.
constexpr int64_t kPartlyStreamedRows = 4;
// An operand up to this thin is multiplied as dot products.
constexpr int64_t kDotRows = 12;
constexpr int64_t kDotCols = 8;
// A block of x and a strip of w, both this deep, stay in L2 together.
constexpr int64_t kDepthBytes = 2560;
constexpr int64_t kBlockRows = 192;
// A packed panel of w, and the sums that are carried from one such panel to the next, stay in L3.
constexpr int64_t kPanelCols = 1024;
constexpr int64_t kCarriedRows = 1152;
// What certainly stays in L2.
constexpr int64_t kNearBytes = 256 << 10;

// This thread's memory for packed blocks and sums. It is bounded by the block sizes above.
std::byte* scratch(size_t bytes) {
  struct Memory {
    std::unique_ptr<void, decltype(&std::free)> data{nullptr, std::free};
    size_t bytes = 0;
  };
  thread_local Memory memory;
  if (bytes > memory.bytes) {
    memory = {};
    const size_t unit = bytes > kHugePage / 8 ? kHugePage : kHugePage / 8;
    const size_t size = round_up(bytes, unit);
    memory.data.reset(std::aligned_alloc(unit, size));
    if (!memory.data) throw std::bad_alloc();
    memory.bytes = size;
    if (unit == kHugePage) madvise(memory.data.get(), size, MADV_HUGEPAGE);
  }
  return static_cast<std::byte*>(memory.data.get());
}

class BlockedProduct {
 public:
  BlockedProduct(const Product& product, const Kernels& kernels, bool streams)
      : product_(product), kernels_(kernels), streams_(streams) {
    const int64_t m = product.y.rows;
    const int64_t n = product.y.cols;
    const int64_t k = product.x.cols;
    const int64_t word = kernels.word_bytes;
    const int64_t values = kernels.values_per_word;
    if (streams) {
      // Few rows of w at a time, so that the hardware prefetcher follows each one.
      const bool is_narrow =
          product.w.row_stride * product.w.element_bytes() <= 512 || n < kernels.strip_cols;
      depth_ = is_narrow ? 128 : (m <= 2 ? 8 : 32);
      panel_cols_ = even_part(n, kNearBytes / (m * word), kColumnStep);
    } else {
      depth_ = even_part(k, kDepthBytes / word * values, 32);
      // With few rows, a narrow panel is still in L2 when it is used.
      panel_cols_ = even_part(n, std::clamp(4 * m, kColumnStep, kPanelCols), kColumnStep);
    }
    block_rows_ = even_part(m, kBlockRows, kStripRows);
    const bool carries = k > depth_;
    panel_rows_ = carries ? even_part(m, kCarriedRows, block_rows_) : m;
    sums_stride_ = panel_cols_ + (64 / word);  // rows start in different cache sets

    const int64_t lane_bytes = depth_ / values * word;
    const int64_t x_bytes = block_rows_ * lane_bytes;
    const int64_t w_bytes = product.packed.data != nullptr ? 0 : panel_cols_ * lane_bytes;
    const int64_t sums_bytes = carries ? std::min(m, panel_rows_) * sums_stride_ * word : 0;
    packed_x_ = scratch(x_bytes + w_bytes + sums_bytes);
    packed_w_ = packed_x_ + x_bytes;
    sums_ = carries ? packed_w_ + w_bytes : nullptr;
  }

  void run() const {
    const Matrix& y = product_.y;
    for (int64_t row = 0; row < y.rows; row += panel_rows_) {
      for (int64_t col = 0; col < y.cols; col += panel_cols_) {
        int64_t k = 0;
        do {
          run_pass(row, col, k);
          k += depth_;
        } while (k < product_.x.cols);
      }
    }
  }

 private:
  // Adds the products from depth k on to the sums of one panel of y.
  void run_pass(int64_t first_row, int64_t col, int64_t k) const {
    const int64_t values = std::min(depth_, product_.x.cols - k);
    const int64_t end_row = std::min(first_row + panel_rows_, product_.y.rows);
    PackedBlock block{.cols = std::min(panel_cols_, product_.y.cols - col),
                      .depth = ceil_div(values, kernels_.values_per_word),
                      .sums = sums_,
                      .sums_stride = sums_stride_,
                      .is_first = k == 0,
                      .product = k + values == product_.x.cols ? &product_ : nullptr,
                      .col = col};
    const bool whole_words = values == block.depth * kernels_.values_per_word;
    const Matrix w = product_.w.block(k, col, values, block.cols);
    const int64_t strip = kernels_.strip_cols;
    const int64_t row_bytes = strip * kernels_.word_bytes;
    // A partial strip is read whole, so enough of w must lie below it.
    const bool is_readable =
        block.cols % strip == 0 || (product_.w.rows - k - values) * w.row_stride >= strip;
    const bool streams = streams_ && whole_words && is_readable;
    if (streams) {
      block.w = {static_cast<std::byte*>(w.data), strip, strip * w.element_bytes(),
                 w.row_stride * w.element_bytes()};
    } else if (const PackedWeights& packed = product_.packed; packed.data != nullptr) {
      const int64_t above = k / kernels_.values_per_word * row_bytes;
      block.w = {packed.data + (col * packed.column_bytes) + above, strip,
                 strip * packed.column_bytes, row_bytes};
    } else {
      block.w = {packed_w_, strip, block.depth * row_bytes, row_bytes};
      kernels_.pack(w, block.w);
    }

    // A shallow product is bound by writing y, which is fastest row by row.
    const bool is_shallow =
        !streams && block.cols > strip && block.depth * kernels_.word_bytes <= kDepthBytes / 8;
    block.band_rows = is_shallow ? kTileRows : block_rows_;
    for (block.row = first_row; block.row < end_row; block.row += block_rows_) {
      block.rows = std::min(block_rows_, end_row - block.row);
      block.x = strips_of_x(product_.x.block(block.row, k, block.rows, values), block.depth);
      const bool goes_deeper = block.row + block.rows == end_row && product_.packed.data != nullptr;
      block.next_w = block.w.data + (goes_deeper ? block.depth * row_bytes : 0);
      if (sums_ != nullptr) {
        block.sums = sums_ + ((block.row - first_row) * sums_stride_ * kernels_.word_bytes);
      }
      (streams ? kernels_.stream : kernels_.multiply)(block);
    }
  }

  [[nodiscard]] Strips strips_of_x(const Matrix& x, int64_t depth) const {
    const int64_t values = kernels_.values_per_word;
    const int64_t bytes = x.element_bytes();
    if (kernels_.stores_words && x.col_stride == 1 && x.cols == depth * values) {
      return {static_cast<std::byte*>(x.data), kStripRows, kStripRows * x.row_stride * bytes,
              kernels_.word_bytes, x.row_stride * bytes};
    }
    const int64_t word = kernels_.word_bytes;
    const Strips strips{packed_x_, kStripRows, kStripRows * depth * word, kStripRows * word, word};
    kernels_.pack(x.transposed(), strips);
    return strips;
  }

  const Product& product_;
  const Kernels& kernels_;
  bool streams_;
  int64_t depth_;  // in values
  int64_t block_rows_;
  int64_t panel_rows_;
  int64_t panel_cols_;
  int64_t sums_stride_;
  std::byte* packed_x_;
  std::byte* packed_w_;
  std::byte* sums_;
};

// Takes the product if one operand is thin and the other is contiguous along K.
bool multiply_as_dots(Product product, const Kernels& kernels) {
  const bool thin_x = product.y.rows <= kDotRows && product.w.row_stride == 1;
  const bool thin_w = product.y.cols <= kDotCols && product.x.col_stride == 1;
  const int64_t k = product.x.cols;
  if (k < kernels.strip_cols || !(thin_x || thin_w)) return false;

  product.w = product.w.transposed();
  for (Matrix* operand : {&product.x, &product.w}) {
    if (operand->col_stride == 1) continue;
    const int64_t bytes = operand->rows * k * operand->element_bytes();
    if (bytes > kPanelCols * kDepthBytes) return false;
    void* copy = scratch(bytes);
    gather(*operand, copy);
    *operand = dense_matrix(copy, operand->dtype, operand->rows, k);
  }
  product.w = product.w.transposed();
  kernels.dot(product);
  return true;
}

}  // namespace

void multiply_blocked(const Product& product) {
  const Kernels& kernels = kernels_for(product.x.dtype);
  const int64_t m = product.y.rows;
  const int64_t n = product.y.cols;
  const bool is_packed = product.packed.data != nullptr;
  if (!is_packed && multiply_as_dots(product, kernels)) return;
  const bool streams =
      !is_packed && m * kernels.values_per_word <= kStreamedRows && product.w.col_stride == 1;
  const int64_t streamed = streams ? n - (n % kernels.strip_cols) : 0;
  if (streamed > 0) BlockedProduct(product.block(0, 0, m, streamed), kernels, true).run();
  if (streamed < n) {
    BlockedProduct(product.block(0, streamed, m, n - streamed), kernels,
                   streams && m <= kPartlyStreamedRows)
        .run();
  }
}

int64_t packed_column_bytes(const Matrix& w) {
  const Kernels& kernels = kernels_for(w.dtype);
  return ceil_div(w.rows, kernels.values_per_word) * kernels.word_bytes;
}

void pack_columns(const Matrix& w, const PackedWeights& to) {
  const Kernels& kernels = kernels_for(w.dtype);
  const int64_t strip = kernels.strip_cols;
  kernels.pack(w, {to.data, strip, strip * to.column_bytes, strip * kernels.word_bytes});
}

}  // namespace anynpu::cpu::gemm
