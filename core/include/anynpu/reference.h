// What each op should give, in plain scalar code that shares nothing with any plugin, and samples
// to try it on. The start-up known answers, the doctor and the conformance suite all use these.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "anynpu/types.h"

namespace anynpu::reference {

// At least float64, and holds every value of every real dtype exactly.
using Number = long double;
// In row-major order. An MX scale and a pair of FP4 values count as their byte.
using Values = std::vector<Number>;
using Shape = std::vector<int64_t>;

// Floats round to nearest, ties to even.
void encode(Number value, anynpu_dtype dtype, std::byte* to);
Number decode(const std::byte* from, anynpu_dtype dtype);
Number rounded(Number value, anynpu_dtype dtype);
int encode_fp4(Number value);
Number decode_fp4(int nibble);
// The relative distance between neighbouring values; 0 for integers.
Number epsilon(anynpu_dtype dtype);

// For tensors in host memory.
Values read(const Tensor& tensor);
void write(const Tensor& tensor, const Values& values);

// What an output should hold, and how far from that each element may be.
struct Expected {
  Values values;
  Values slack;  // empty for an exact result
  bool signed_zeros = false;

  [[nodiscard]] bool allows(size_t index, Number got) const;
};

// One for each output. Reads no tensor's data. An op that communicates has a group of one rank.
std::vector<Expected> outputs_for(const Op& op, std::span<const Values> inputs);

// Not rounded. `weights` are empty or one per input.
Values fold(std::span<const Values> inputs, anynpu_dtype dtype, anynpu_reduce_op op,
            std::span<const double> weights = {});
// Allows for `steps` roundings to the dtype.
Expected within_rounding(Values values, anynpu_dtype dtype, Number steps = 1);
// x [m,k] @ w [k,n], with the slack of accumulating in float32, or float64 for that dtype.
Expected product(const Values& x, const Values& w, int64_t m, int64_t k, int64_t n,
                 anynpu_dtype dtype);
// Adds factor * term, which repeats if it is shorter, with the slack of rounding both to the dtype.
void accumulate(Expected& total, const Expected& term, Number factor, anynpu_dtype dtype);

struct SampleTensor {
  anynpu_dtype dtype;
  Shape shape;
  Values values;
  bool by_columns = false;  // a matrix that is stored transposed
};

// A tiny call whose answer shows the usual faults of a kernel, such as TF32 or a lost NaN.
struct Sample {
  std::string_view name;  // its row in the doctor's table
  std::vector<SampleTensor> inputs;
  SampleTensor output;  // the first one's dtype; for a fill also its shape, and the value
  std::vector<double> scalars;
  anynpu_reduce_op reduce = ANYNPU_SUM;
  bool is_required = false;  // a device that gets it wrong is refused
  bool is_exact = true;      // no step rounds but the last, so the reference's slack is not needed
  anynpu_op_kind kind{};     // set by samples()
};

inline constexpr std::array kSampleDtypes{ANYNPU_FLOAT32, ANYNPU_FLOAT16, ANYNPU_BFLOAT16,
                                          ANYNPU_INT32};
// Those of all ops, for one of these dtypes.
std::vector<Sample> samples(anynpu_dtype dtype);

// A sample's tensors in one block of memory. Copy image() to the device, run op(), copy it back.
class SampleCall {
 public:
  static constexpr size_t kBytes = 8192;

  SampleCall(const Sample& sample, void* device_block);
  SampleCall(const SampleCall&) = delete;
  SampleCall& operator=(const SampleCall&) = delete;
  ~SampleCall() = default;

  [[nodiscard]] const Op& op() const { return op_; }
  [[nodiscard]] std::byte* image() { return image_.data(); }
  [[nodiscard]] std::vector<Expected> expected() const;
  [[nodiscard]] bool is_right() const;

 private:
  Tensor place(Tensor tensor);
  [[nodiscard]] Tensor in_image(Tensor tensor) const;

  const Sample& sample_;
  std::byte* device_block_;
  mutable std::vector<std::byte> image_;
  size_t used_ = 0;
  std::array<std::byte, 8> element_{};
  std::vector<Tensor> inputs_;
  std::vector<Tensor> outputs_;
  std::vector<Values> values_;
  Op op_;
};

}  // namespace anynpu::reference
