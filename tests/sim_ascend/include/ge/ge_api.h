// The simulator's stand-in for the part of GE's session API that anynpu calls.
#pragma once

#include <graph/operator_factory.h>

#include <map>

namespace ge {

using Status = uint32_t;
constexpr Status SUCCESS = 0;

Status GEInitialize(const std::map<AscendString, AscendString>& options);
Status GEFinalize();
AscendString GEGetErrorMsgV2();

class Session {
 public:
  explicit Session(const std::map<AscendString, AscendString>& options);
  ~Session();

  Status AddGraphWithCopy(uint32_t id, const Graph& graph);
  Status CompileGraph(uint32_t id);
  Status RunGraphWithStreamAsync(uint32_t id, void* stream, const std::vector<Tensor>& inputs,
                                 std::vector<Tensor>& outputs);
  Status RemoveGraph(uint32_t id);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ge
