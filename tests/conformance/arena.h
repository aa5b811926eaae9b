// The device memory of one case. Every byte that is not an expected output must stay as it was, so
// a changed input or a write past an output's end fails the case.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "anynpu/runtime.h"
#include "values.h"

namespace anynpu::conformance {

enum class Layout : uint8_t {
  kContiguous,
  kOffset,      // contiguous, but aligned only to its element
  kTransposed,  // in the last two dims
  kGaps,        // every other element of padded rows
};
inline constexpr auto kLayoutNames =
    std::to_array<std::string_view>({"contiguous", "offset", "transposed", "with gaps"});
using anynpu::name_of;
constexpr std::string_view name_of(Layout layout) {
  return kLayoutNames.at(static_cast<size_t>(layout));
}

class Arena {
 public:
  explicit Arena(const Context& context);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Starts a case.
  void clear();
  Tensor tensor(anynpu_dtype dtype, const Shape& shape, Layout layout = Layout::kContiguous);
  Tensor tensor(anynpu_dtype dtype, const Shape& shape, const Values& values,
                Layout layout = Layout::kContiguous);
  // Values are in row-major order.
  void write(const Tensor& tensor, const Values& values);
  void expect(const Tensor& tensor, Expected expected);
  // What the op's reference gives for the inputs as they are now.
  void expect_reference(const Op& op);

  // Uploads, calls `work` and downloads without waiting in between, then checks.
  void run(const std::function<void()>& work);
  [[nodiscard]] Values result(const Tensor& tensor) const;

 private:
  [[nodiscard]] std::vector<size_t> offsets_of(const Tensor& tensor) const;

  Context context_;
  void* device_ = nullptr;
  std::byte* before_ = nullptr;  // pinned, as is `after_`
  std::byte* after_ = nullptr;
  size_t used_ = 0;
  std::vector<std::pair<Tensor, Expected>> outputs_;
};

}  // namespace anynpu::conformance
