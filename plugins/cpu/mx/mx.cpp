#include "plugins/cpu/mx/mx.h"

#include <algorithm>

#include "anynpu/types.h"
#include "plugins/cpu/elementwise/parallel.h"
#include "plugins/cpu/mx/codec.h"
#include "plugins/cpu/mx/matmul.h"
#include "plugins/cpu/simd/reduce.h"

namespace anynpu::cpu {
namespace {

constexpr int64_t kParallelBlocks = 1024;
constexpr int64_t kRunBlocks = 32;

// Calls body(first block, count, buffer) for runs of blocks whose float32 values fit the buffer.
template <typename Body>
void for_each_run(const Tensor& scales, const anynpu_call& call, const Body& body) {
  const int64_t blocks = element_count(scales);
  parallel_ranges(blocks, blocks < kParallelBlocks ? 1 : call.threads,
                  [&](int64_t begin, int64_t end, int /*thread*/) {
                    alignas(64) float buffer[kRunBlocks * kBlockValues];
                    for (int64_t first = begin; first < end; first += kRunBlocks) {
                      body(first, std::min(kRunBlocks, end - first), buffer);
                    }
                  });
}

void quantize(const Tensor& x, const Tensor& data, const Tensor& scales, const anynpu_call& call) {
  const Blocks to(data, scales);
  for_each_run(scales, call, [&](int64_t first, int64_t count, float* buffer) {
    void* values = advance(x.data, x.dtype, first * kBlockValues);
    if (x.dtype != ANYNPU_FLOAT32) {
      convert(values, x.dtype, buffer, ANYNPU_FLOAT32, count * kBlockValues);
      values = buffer;
    }
    encode_blocks(static_cast<float*>(values), to.from(first), count);
  });
}

void dequantize(const Tensor& data, const Tensor& scales, const Tensor& y,
                const anynpu_call& call) {
  const Blocks from(data, scales);
  for_each_run(scales, call, [&](int64_t first, int64_t count, float* buffer) {
    void* values = advance(y.data, y.dtype, first * kBlockValues);
    if (y.dtype == ANYNPU_FLOAT32) {
      return decode_blocks(from.from(first), static_cast<float*>(values), count);
    }
    decode_blocks(from.from(first), buffer, count);
    convert(buffer, ANYNPU_FLOAT32, values, y.dtype, count * kBlockValues);
  });
}

}  // namespace

bool supports_mx(const anynpu_op& op) {
  const Tensor& values = op.kind == ANYNPU_OP_MX_QUANTIZE ? op.inputs[0] : op.outputs[0];
  return is_half(values.dtype) || values.dtype == ANYNPU_FLOAT32;
}

void mx(const anynpu_op& op, const anynpu_call& call) {
  if (op.kind == ANYNPU_OP_MX_MATMUL) return mx_matmul(op, call);
  if (op.kind == ANYNPU_OP_MX_QUANTIZE) {
    return quantize(op.inputs[0], op.outputs[0], op.outputs[1], call);
  }
  dequantize(op.inputs[0], op.inputs[1], op.outputs[0], call);
}

}  // namespace anynpu::cpu
