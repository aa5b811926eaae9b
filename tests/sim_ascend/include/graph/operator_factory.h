// The simulator's stand-in for the part of GE's graph API that anynpu calls.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#if _GLIBCXX_USE_CXX11_ABI && !defined(SIM_GE_IMPLEMENTATION)
#error "GE is built on the old libstdc++ ABI"
#endif

namespace ge {

using graphStatus = uint32_t;

enum DataType { DT_FLOAT = 0, DT_FLOAT16 = 1, DT_BF16 = 27 };
enum Format { FORMAT_ND = 2 };
enum Placement { kPlacementHost = 0, kPlacementDevice = 1 };

// The simulator reads these classes' members directly. GE has none of them, so the library that
// also compiles against the real headers can't.
class AscendString {
 public:
  AscendString() = default;
  AscendString(const char* text);
  [[nodiscard]] const char* GetString() const { return text_.empty() ? nullptr : text_.data(); }
  bool operator<(const AscendString& other) const { return text_ < other.text_; }

 private:
  std::vector<char> text_;
};

struct Shape {
  explicit Shape(const std::vector<int64_t>& dims) : dims_(dims) {}

  std::vector<int64_t> dims_;
};

struct TensorDesc {
  explicit TensorDesc(Shape shape, Format /*format*/, DataType type)
      : shape_(std::move(shape)), type_(type) {}
  void SetPlacement(Placement placement) { placement_ = placement; }

  Shape shape_;
  DataType type_;
  Placement placement_ = kPlacementHost;
};

struct Tensor {
  explicit Tensor(TensorDesc desc) : desc_(std::move(desc)) {}
  graphStatus SetData(uint8_t* data, size_t size, const std::function<void(uint8_t*)>& deleter);

  TensorDesc desc_;
  std::shared_ptr<uint8_t> data_;
  size_t size_ = 0;
};

struct Node;

struct Operator {
  [[nodiscard]] bool IsEmpty() const { return !node_; }
  Operator& SetInput(const char* name, const Operator& source);
  Operator& SetAttr(const char* name, int64_t value);
  Operator& SetAttr(const char* name, float value);
  Operator& SetAttr(const char* name, bool value);
  graphStatus UpdateInputDesc(const char* name, const TensorDesc& desc);
  graphStatus UpdateOutputDesc(const char* name, const TensorDesc& desc);

  std::shared_ptr<Node> node_;
};

struct OperatorFactory {
  static Operator CreateOperator(const char* name, const char* type);
};

struct Graph {
  explicit Graph(const char* /*name*/) {}
  Graph& SetInputs(const std::vector<Operator>& inputs) {
    inputs_ = inputs;
    return *this;
  }
  Graph& SetOutputs(const std::vector<Operator>& outputs) {
    outputs_ = outputs;
    return *this;
  }

  std::vector<Operator> inputs_;
  std::vector<Operator> outputs_;
};

}  // namespace ge
