// matmul_all_reduce without PyTorch: one process drives several devices, with a thread for each.
//
//   init_all [CONFIG]
#include <algorithm>
#include <array>
#include <future>
#include <iostream>
#include <numeric>
#include <vector>

#include "anynpu/config.h"
#include "anynpu/group.h"
#include "anynpu/staging.h"
#include "anynpu/workspace.h"

namespace {

constexpr int64_t kM = 64;
constexpr int64_t kK = 32;  // on each device
constexpr int64_t kN = 48;
constexpr float kBias = 10;

anynpu::Tensor filled(std::initializer_list<int64_t> shape, float value, anynpu::Workspace& memory,
                      const anynpu::Context& context) {
  const anynpu::Tensor tensor = memory.tensor(ANYNPU_FLOAT32, shape);
  std::vector<float> values(anynpu::element_count(tensor), value);
  anynpu::upload(anynpu::contiguous_tensor(values.data(), ANYNPU_FLOAT32, shape), tensor, context);
  return tensor;
}

// Rank r multiplies a matrix of r + 1 by a matrix of ones. Returns whether the result is right.
bool run_rank(const anynpu::Plugin& plugin, int device, anynpu::Group& group) {
  const anynpu::Stream stream(plugin, device);
  const anynpu::Context context = stream.context();
  anynpu::Workspace memory(context);
  const std::array inputs{filled({kM, kK}, static_cast<float>(group.rank() + 1), memory, context),
                          filled({kK, kN}, 1, memory, context),
                          filled({kN}, kBias, memory, context)};
  const anynpu::Tensor y = memory.tensor(ANYNPU_FLOAT32, std::array{kM, kN});

  const anynpu::Route route =
      group.run(anynpu::make_op(ANYNPU_OP_MATMUL_ALL_REDUCE, inputs, {&y, 1}), context);

  const anynpu::HostTensor result = anynpu::download(y, context);
  const std::span values(static_cast<const float*>(result.view.data), kM * kN);
  const int rank_sum = group.size() * (group.size() + 1) / 2;
  const float expected = static_cast<float>(kK * rank_sum) + kBias;
  std::cout << std::format("{} device {}: y[0][0] = {}, expected {}, by the {} route\n",
                           plugin.name, device, values[0], expected,
                           anynpu::kRouteNames.at(static_cast<size_t>(route)));
  return std::ranges::count(values, expected) == kM * kN;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc > 1) anynpu::configure(argv[1]);
  const anynpu::Plugin& plugin = anynpu::configured_plugin();
  std::vector<int> devices(std::min(anynpu::device_count(plugin), 4));
  std::iota(devices.begin(), devices.end(), 0);

  const auto groups = anynpu::Group::create_all(plugin, devices);
  std::vector<std::future<bool>> ranks;
  ranks.reserve(devices.size());
  for (const int device : devices) {
    ranks.push_back(std::async(std::launch::async, [&, device] {
      try {
        return run_rank(plugin, device, *groups[device]);
      } catch (const std::exception& error) {
        groups[device]->abort(error.what());  // so that the others stop waiting
        throw;
      }
    }));
  }
  return std::ranges::all_of(ranks, [](auto& rank) { return rank.get(); }) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
