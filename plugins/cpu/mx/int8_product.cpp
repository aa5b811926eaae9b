#include "plugins/cpu/mx/int8_product.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "anynpu/types.h"
#include "plugins/cpu/elementwise/move.h"

// Unlike the other kernels, this one gains from the targets with an int8 dot product.
#define HWY_DISABLED_TARGETS                                                                \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_NEON | HWY_SVE | \
   HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plugins/cpu/mx/int8_product.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/cache_control.h>
// clang-format on

#define ANYNPU_UNROLLED _Pragma("GCC unroll 8")

HWY_BEFORE_NAMESPACE();
namespace anynpu::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, 16> kFloats;
constexpr hn::RebindToSigned<decltype(kFloats)> kInts;
constexpr hn::Repartition<uint8_t, decltype(kFloats)> kBytes;
constexpr hn::Repartition<int8_t, decltype(kFloats)> kSignedBytes;
constexpr int kLanes = hn::MaxLanes(kFloats);
using Floats = hn::Vec<decltype(kFloats)>;
using Ints = hn::Vec<decltype(kInts)>;

constexpr int kBlockBytes = 16;
constexpr int kBlockWords = 8;  // of four int8 values each
constexpr int kStripBlocks = 16;
// The instruction wants one operand unsigned, so b's values are raised by this much.
constexpr int kRaise = 12;

// Up to this many rows of a, reading b as it is stored beats repacking it.
constexpr int64_t kStreamedRows = 12;
constexpr int64_t kStreamedPairs = 16;  // of rows of b, which stay in the L2 cache
// How many strips of a are packed at a time; they stay in the L2 cache.
constexpr int64_t kPackedStrips = 512;
constexpr int kPanelVectors = kLanes == 16 ? 3 : 2;
constexpr int kPanelCols = kPanelVectors * kLanes;
static_assert(kColMultiple % kPanelCols == 0);

// Consecutive blocks of one row of a. A block's integer sum begins at `start`: the bits of the
// float `offset`, less what raising b adds. The offset's last place is worth the block's scale, so
// the finished sum, read as a float, is the offset plus the scaled dot product.
struct alignas(64) Strip {
  int32_t words[kBlockWords][kStripBlocks];
  int32_t start[kStripBlocks];
  float offset[kStripBlocks];
};

// The same blocks of several rows of b, one row in each lane.
struct alignas(64) Panel {
  struct {
    int32_t words[kBlockWords][kPanelCols];
    float scale[kPanelCols];
  } blocks[kStripBlocks];
};

// Adds up one block's dot product in each lane.
#if HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3_DL
class BlockSum {
 public:
  HWY_INLINE void begin(Ints start) {
    start_ = start;
    pairs_ = hn::Zero(kShorts);
  }
  HWY_INLINE void add(Ints raised, Ints values) {
    pairs_ = hn::Add(pairs_, hn::SatWidenMulPairwiseAdd(kShorts, hn::BitCast(kBytes, raised),
                                                        hn::BitCast(kSignedBytes, values)));
    asm("" : "+v"(pairs_.raw));  // GCC would regroup the sums, and run out of registers
  }
  [[nodiscard]] HWY_INLINE Ints end() const {
    return hn::Add(start_, hn::WidenMulPairwiseAdd(kInts, pairs_, hn::Set(kShorts, 1)));
  }

 private:
  static constexpr hn::Repartition<int16_t, decltype(kInts)> kShorts{};
  Ints start_;
  hn::Vec<decltype(kShorts)> pairs_;
};
#else
class BlockSum {
 public:
  HWY_INLINE void begin(Ints start) { sum_ = start; }
  HWY_INLINE void add(Ints raised, Ints values) {
    // Raised values fit a signed byte too, which is what Arm multiplies.
    const hn::Repartition<hwy::If<HWY_ARCH_X86, uint8_t, int8_t>, decltype(kInts)> d;
    sum_ = hn::SumOfMulQuadAccumulate(kInts, hn::BitCast(d, raised),
                                      hn::BitCast(kSignedBytes, values), sum_);
  }
  [[nodiscard]] HWY_INLINE Ints end() const { return sum_; }

 private:
  Ints sum_;
};
#endif

HWY_INLINE Floats accumulate(Floats total, const BlockSum& sum, Floats offset, Floats scale) {
  return hn::MulAdd(hn::Sub(hn::BitCast(kFloats, sum.end()), offset), scale, total);
}

// Consecutive stored blocks, one in each lane.
class LaneBlocks {
 public:
  HWY_INLINE void load(const uint8_t* data) {
    Ints stored[4];
    ANYNPU_UNROLLED
    for (int i = 0; i < 4; ++i) {
      stored[i] = hn::BitCast(kInts, hn::LoadU(kBytes, data + (i * 4 * kLanes)));
    }
    const Ints evens[]{hn::ConcatEven(kInts, stored[1], stored[0]),
                       hn::ConcatEven(kInts, stored[3], stored[2])};
    const Ints odds[]{hn::ConcatOdd(kInts, stored[1], stored[0]),
                      hn::ConcatOdd(kInts, stored[3], stored[2])};
    quarters_[0] = hn::ConcatEven(kInts, evens[1], evens[0]);
    quarters_[1] = hn::ConcatOdd(kInts, evens[1], evens[0]);
    quarters_[2] = hn::ConcatEven(kInts, odds[1], odds[0]);
    quarters_[3] = hn::ConcatOdd(kInts, odds[1], odds[0]);
  }

  // Four of each block's values, doubled and raised.
  [[nodiscard]] HWY_INLINE Ints word(int index, int8_t raise) const {
    const auto table = hn::Add(hn::Dup128VecFromValues(kSignedBytes, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1,
                                                       -2, -3, -4, -6, -8, -12),
                               hn::Set(kSignedBytes, raise));
    const Ints quarter = quarters_[index / 2];
    const Ints codes = index % 2 == 0 ? quarter : hn::ShiftRight<4>(quarter);
    return hn::TableLookupBytes(hn::BitCast(kInts, table),
                                hn::And(codes, hn::Set(kInts, 0x0F0F0F0F)));
  }

 private:
  Ints quarters_[4];
};

// Half of each relative scale, which undoes the doubling. Finite for any bytes.
HWY_INLINE Ints load_scale_bits(const uint8_t* bytes, Ints origins) {
  const auto stored =
      hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<uint8_t, decltype(kInts)>(), bytes));
  const auto exponent = hn::Sub(stored, hn::Sub(origins, hn::Set(kInts, 126)));
  return hn::ShiftLeft<23>(hn::Clamp(exponent, hn::Set(kInts, 126 + kLowestExponent),
                                     hn::Set(kInts, 126 + kHighestExponent)));
}

// A copy of fewer blocks than a strip has, followed by zeros.
struct PaddedBlocks {
  uint8_t data[kStripBlocks * kBlockBytes];
  uint8_t scales[kStripBlocks];

  HWY_NOINLINE void replace(Blocks& blocks, int64_t count) {
    *this = {};
    blocks.data = static_cast<uint8_t*>(std::memcpy(data, blocks.data, count * kBlockBytes));
    blocks.scales = static_cast<uint8_t*>(std::memcpy(scales, blocks.scales, count));
  }
};

void pack_strip(const MxRows& a, int64_t row, int64_t first, Strip& strip) {
  Blocks from = a.at(row, first);
  PaddedBlocks padded;
  if (a.blocks - first < kStripBlocks) padded.replace(from, a.blocks - first);
  for (int lane = 0; lane < kStripBlocks; lane += kLanes) {
    LaneBlocks blocks;
    blocks.load(from.data + (lane * kBlockBytes));
    BlockSum excess;
    excess.begin(hn::Zero(kInts));
    ANYNPU_UNROLLED
    for (int w = 0; w < kBlockWords; ++w) {
      hn::Store(blocks.word(w, 0), kInts, &strip.words[w][lane]);
      excess.add(hn::BitCast(kInts, hn::Set(kBytes, kRaise)), blocks.word(w, 0));
    }
    // 1.5 * 2^23 times the scale: the exponent stays the same for sums of either sign.
    const auto offset = hn::Add(load_scale_bits(from.scales + lane, hn::Set(kInts, a.origins[row])),
                                hn::Set(kInts, (23 << 23) | (1 << 22)));
    hn::Store(hn::BitCast(kFloats, offset), kFloats, &strip.offset[lane]);
    hn::Store(hn::Sub(offset, excess.end()), kInts, &strip.start[lane]);
  }
}

// Fills strips[count][padded rows]; the padding repeats the last row.
void pack_strips(const MxRows& a, int64_t first, int64_t count, Strip* strips) {
  const int64_t rows = round_up(a.count, kRowMultiple);
  for (int64_t row = 0; row < rows; ++row) {
    const Blocks ahead = a.at(std::min(row + 6, a.count - 1), first);
    for (int line = 0; line < 4; ++line) hwy::Prefetch(ahead.data + (line * 64));
    hwy::Prefetch(ahead.scales);
    for (int64_t s = 0; s < count; ++s) {
      pack_strip(a, std::min(row, a.count - 1), first + (s * kStripBlocks),
                 strips[(s * rows) + row]);
    }
  }
}

// ---- Few rows: b is read once, with a block in each lane. ----

// Multiplies kRows rows of a by two rows of b.
template <int kRows>
HWY_NOINLINE void stream_pair(const Strip* strips, int64_t strip_rows, const MxRows& b,
                              std::array<int64_t, 2> cols, float* sums, int64_t row_stride) {
  Floats totals[kRows][2];
  ANYNPU_UNROLLED
  for (int r = 0; r < kRows; ++r) totals[r][0] = totals[r][1] = hn::Zero(kFloats);
  std::array from{b.at(cols[0]), b.at(cols[1])};
  // Past its end a row reads into the next one, where a is zero. The last rows cannot.
  const int64_t readable = (b.count - cols[1]) * b.blocks;
  const Ints origins[]{hn::Set(kInts, b.origins[cols[0]]), hn::Set(kInts, b.origins[cols[1]])};
  const uint8_t* data[]{from[0].data, from[1].data};
  const uint8_t* scale_bytes[]{from[0].scales, from[1].scales};
  PaddedBlocks padded[2];

  const auto step = [&](int64_t block) HWY_ATTR __attribute__((always_inline)) {
    const Strip* strip = strips + (block / kStripBlocks * strip_rows);
    const int64_t lane = block % kStripBlocks;
    LaneBlocks blocks[2];
    BlockSum dots[kRows][2];
    ANYNPU_UNROLLED
    for (int c = 0; c < 2; ++c) {
      blocks[c].load(data[c]);
      ANYNPU_UNROLLED
      for (int at = 0; at < kLanes * kBlockBytes; at += 64) hwy::Prefetch(data[c] + 2048 + at);
      ANYNPU_UNROLLED
      for (int r = 0; r < kRows; ++r) dots[r][c].begin(hn::Load(kInts, &strip[r].start[lane]));
    }
    ANYNPU_UNROLLED
    for (int w = 0; w < kBlockWords; ++w) {
      const Ints raised[]{blocks[0].word(w, kRaise), blocks[1].word(w, kRaise)};
      ANYNPU_UNROLLED
      for (int r = 0; r < kRows; ++r) {
        const Ints values = hn::Load(kInts, &strip[r].words[w][lane]);
        dots[r][0].add(raised[0], values);
        dots[r][1].add(raised[1], values);
      }
    }
    ANYNPU_UNROLLED
    for (int c = 0; c < 2; ++c) {
      const auto scale = hn::BitCast(kFloats, load_scale_bits(scale_bytes[c], origins[c]));
      ANYNPU_UNROLLED
      for (int r = 0; r < kRows; ++r) {
        totals[r][c] =
            accumulate(totals[r][c], dots[r][c], hn::Load(kFloats, &strip[r].offset[lane]), scale);
      }
      data[c] += kLanes * kBlockBytes;
      scale_bytes[c] += kLanes;
    }
  };
  int64_t block = 0;
  for (const int64_t end = std::min(b.blocks, readable - kLanes + 1); block < end;
       block += kLanes) {
    step(block);
  }
  if (block < b.blocks) {
    ANYNPU_UNROLLED
    for (int c = 0; c < 2; ++c) {
      from[c] = from[c].from(block);
      padded[c].replace(from[c], b.blocks - block);
      data[c] = from[c].data;
      scale_bytes[c] = from[c].scales;
    }
    step(block);
  }
  ANYNPU_UNROLLED
  for (int r = 0; r < kRows; ++r) {
    sums[(r * row_stride) + cols[0]] = hn::ReduceSum(kFloats, totals[r][0]);
    sums[(r * row_stride) + cols[1]] = hn::ReduceSum(kFloats, totals[r][1]);
  }
}

void multiply_streaming(const MxRows& a, const MxRows& b, float* sums, int64_t row_stride,
                        Strip* strips) {
  static constexpr std::array kKernels{stream_pair<1>, stream_pair<2>, stream_pair<3>,
                                       stream_pair<4>};
  pack_strips(a, 0, ceil_div(a.blocks, kStripBlocks), strips);
  // Pairing a row of each half makes two long streams through memory.
  const int64_t pairs = ceil_div(b.count, 2);
  for (int64_t begin = 0; begin < pairs; begin += kStreamedPairs) {
    for (int64_t row = 0; row < a.count; row += 4) {
      for (int64_t col = begin; col < std::min(begin + kStreamedPairs, pairs); ++col) {
        kKernels[std::min<int64_t>(a.count - row, 4) - 1](
            strips + row, round_up(a.count, kRowMultiple), b, {col, col + (b.count / 2)},
            sums + (row * row_stride), row_stride);
      }
    }
  }
}

// ---- Many rows: b is repacked in panels that stay in the L1 cache. ----

void pack_panel(const MxRows& b, int64_t col, int64_t first, int64_t count, Panel& panel) {
  alignas(64) uint8_t data[kStripBlocks][kPanelCols][kBlockBytes];
  alignas(64) uint8_t scales[kStripBlocks][kPanelCols];
  const int64_t cols = std::min<int64_t>(kPanelCols, b.count - col);
  if (cols < kPanelCols) {
    std::memset(data, 0, sizeof(data));
    std::memset(scales, 0, sizeof(scales));
  }
  const Blocks from = b.at(col, first);
  move_plane({from.data, b.blocks, 1}, {data, 1, kPanelCols}, cols, count, kBlockBytes);
  move_plane({from.scales, 1, b.blocks}, {scales, kPanelCols, 1}, count, cols, 1);
  for (int64_t block = 0; block < count; ++block) {
    for (int lane = 0; lane < kPanelCols; lane += kLanes) {
      LaneBlocks blocks;
      blocks.load(data[block][lane]);
      ANYNPU_UNROLLED
      for (int w = 0; w < kBlockWords; ++w) {
        hn::Store(blocks.word(w, kRaise), kInts, &panel.blocks[block].words[w][lane]);
      }
      const Ints bits =
          load_scale_bits(&scales[block][lane], hn::LoadU(kInts, b.origins + col + lane));
      hn::Store(hn::BitCast(kFloats, bits), kFloats, &panel.blocks[block].scale[lane]);
    }
  }
}

HWY_NOINLINE void multiply_panel(const Strip* strips, const Panel& panel, int64_t count,
                                 float* sums, int64_t row_stride, bool is_first) {
  constexpr int kRows = kRowMultiple;
  Floats totals[kRows][kPanelVectors];
  ANYNPU_UNROLLED
  for (int r = 0; r < kRows; ++r) {
    ANYNPU_UNROLLED
    for (int v = 0; v < kPanelVectors; ++v) {
      totals[r][v] = hn::Zero(kFloats);
      hwy::Prefetch(sums + (r * row_stride) + (v * kLanes));
    }
  }
  for (int64_t block = 0; block < count; ++block) {
    const auto* next = reinterpret_cast<const char*>(strips + kRows);
    ANYNPU_UNROLLED
    for (int line = 0; line < 3; ++line) {
      hwy::Prefetch(next + (block * kRows * sizeof(Strip) / kStripBlocks) + (line * 64));
    }
    BlockSum dots[kRows][kPanelVectors];
    ANYNPU_UNROLLED
    for (int r = 0; r < kRows; ++r) {
      ANYNPU_UNROLLED
      for (int v = 0; v < kPanelVectors; ++v)
        dots[r][v].begin(hn::Set(kInts, strips[r].start[block]));
    }
    ANYNPU_UNROLLED
    for (int w = 0; w < kBlockWords; ++w) {
      ANYNPU_UNROLLED
      for (int r = 0; r < kRows; ++r) {
        const Ints values = hn::Set(kInts, strips[r].words[w][block]);
        ANYNPU_UNROLLED
        for (int v = 0; v < kPanelVectors; ++v) {
          dots[r][v].add(hn::Load(kInts, &panel.blocks[block].words[w][v * kLanes]), values);
        }
      }
    }
    ANYNPU_UNROLLED
    for (int r = 0; r < kRows; ++r) {
      ANYNPU_UNROLLED
      for (int v = 0; v < kPanelVectors; ++v) {
        totals[r][v] =
            accumulate(totals[r][v], dots[r][v], hn::Set(kFloats, strips[r].offset[block]),
                       hn::Load(kFloats, &panel.blocks[block].scale[v * kLanes]));
      }
    }
  }
  ANYNPU_UNROLLED
  for (int r = 0; r < kRows; ++r) {
    ANYNPU_UNROLLED
    for (int v = 0; v < kPanelVectors; ++v) {
      float* sum = sums + (r * row_stride) + (v * kLanes);
      hn::StoreU(is_first ? totals[r][v] : hn::Add(totals[r][v], hn::LoadU(kFloats, sum)), kFloats,
                 sum);
    }
  }
}

// Asks for one strip of some rows of b, without displacing the panel from the L1 cache.
void prefetch_rows(const MxRows& b, int64_t begin, int64_t end, int64_t first) {
  for (int64_t col = begin; col < std::min(end, b.count); ++col) {
    const Blocks from = b.at(col, first);
    for (int line = 0; line < 4; ++line) __builtin_prefetch(from.data + (line * 64), 0, 2);
    __builtin_prefetch(from.scales, 0, 2);
  }
}

void multiply_packed(const MxRows& a, const MxRows& b, float* sums, int64_t row_stride,
                     Strip* strips) {
  const int64_t rows = round_up(a.count, kRowMultiple);
  const int64_t chunk = std::max<int64_t>(kPackedStrips / rows, 1) * kStripBlocks;
  const int64_t prefetched = ceil_div(kPanelCols, rows / kRowMultiple);
  Panel panel;
  for (int64_t begin = 0; begin < a.blocks; begin += chunk) {
    const int64_t end = std::min(begin + chunk, a.blocks);
    pack_strips(a, begin, ceil_div(end - begin, kStripBlocks), strips);
    for (int64_t col = 0; col < b.count; col += kPanelCols) {
      const Strip* strip = strips;
      for (int64_t first = begin; first < end; first += kStripBlocks) {
        const int64_t count = std::min<int64_t>(kStripBlocks, end - first);
        pack_panel(b, col, first, count, panel);
        const bool is_last = first + count == end;
        int64_t ahead = is_last ? col + kPanelCols : col;
        const int64_t ahead_end = ahead + kPanelCols;
        for (int64_t row = 0; row < rows; row += kRowMultiple, strip += kRowMultiple) {
          prefetch_rows(b, ahead, std::min(ahead + prefetched, ahead_end),
                        is_last ? begin : first + count);
          ahead += prefetched;
          multiply_panel(strip, panel, count, sums + (row * row_stride) + col, row_stride,
                         first == 0);
        }
      }
    }
  }
}

size_t scratch_bytes(int64_t rows, int64_t blocks) {
  const int64_t streamed = std::min(round_up(rows, kRowMultiple), kStreamedRows);
  const int64_t whole = round_up(rows, kRowMultiple) * ceil_div(blocks, kStripBlocks);
  const int64_t packed = std::min(whole, std::max(kPackedStrips, round_up(rows, kRowMultiple)));
  return std::max(streamed * ceil_div(blocks, kStripBlocks), packed) * sizeof(Strip);
}

void multiply(const MxRows& a, const MxRows& b, float* sums, int64_t row_stride, void* scratch) {
  (a.count <= kStreamedRows ? multiply_streaming : multiply_packed)(a, b, sums, row_stride,
                                                                    static_cast<Strip*>(scratch));
}

}  // namespace
}  // namespace anynpu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anynpu::cpu {

HWY_EXPORT(scratch_bytes);
HWY_EXPORT(multiply);

size_t int8_scratch_bytes(int64_t rows, int64_t blocks) {
  return HWY_DYNAMIC_DISPATCH(scratch_bytes)(rows, blocks);
}

void multiply_int8(const MxRows& a, const MxRows& b, float* sums, int64_t row_stride,
                   void* scratch) {
  HWY_DYNAMIC_DISPATCH(multiply)(a, b, sums, row_stride, scratch);
}

}  // namespace anynpu::cpu
#endif
