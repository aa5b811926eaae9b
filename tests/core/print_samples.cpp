// Prints every op's samples with the reference's answers, one Python literal a line.
#include <iostream>

#include "anynpu/reference.h"

namespace {

using namespace anynpu;
using namespace anynpu::reference;

std::string tensor_text(const Tensor& tensor, const Values& values) {
  std::string numbers;
  for (const Number value : values) numbers += std::format("'{}',", static_cast<double>(value));
  return std::format("('{}', [{}], [{}]),", name_of(tensor.dtype), join(shape_of(tensor)), numbers);
}

}  // namespace

int main() {
  std::vector<std::byte> block(SampleCall::kBytes);
  for (const anynpu_dtype dtype : kSampleDtypes) {
    for (const Sample& sample : samples(dtype)) {
      const SampleCall call(sample, block.data());
      std::cout << std::format(
          "('{}', '{}', [{}], [", name_of(sample.kind), name_of(sample.reduce),
          sample.inputs.empty() ? join(sample.output.values) : join(sample.scalars));
      for (size_t i = 0; const SampleTensor& input : sample.inputs) {
        std::cout << tensor_text(call.op().inputs[i++], input.values);
      }
      std::cout << "], [";
      for (size_t i = 0; const Expected& output : call.expected()) {
        std::cout << tensor_text(call.op().outputs[i++], output.values);
      }
      std::cout << "])\n";
    }
  }
}
