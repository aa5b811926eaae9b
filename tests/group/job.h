// Ranks as threads, on made-up hosts and on plugins that can do less than the host's.
#pragma once

#include <gtest/gtest.h>

#include <barrier>
#include <future>
#include <thread>

#include "memory_network.h"

namespace anynpu::test {

// The host plugin under another name, as a device that demands what plugin.h lets it demand.
inline Plugin& new_device(const std::string& name) {
  static auto& plugins = *new std::list<Plugin>;
  Plugin& plugin = plugins.emplace_back(host_plugin());
  plugin.name = name;
  plugin.abi.features = 0;
  plugin.comm.partition = nullptr;
  plugin.comm.post = nullptr;
  plugin.ops.supports = [](const Op* op) {
    return communicates(op->kind) ? 0 : host_plugin().ops.supports(op);
  };
  return plugin;
}

struct Rank {
  Route run(const Collective& collective) const { return group->run(collective, context); }

  template <typename T>
  Route all_reduce(std::vector<T>& values, anynpu_dtype dtype,
                   anynpu_reduce_op op = ANYNPU_SUM) const {
    const Span all{values.data(), values.size()};
    return run(
        {.kind = ANYNPU_ALL_REDUCE, .dtype = dtype, .reduce = op, .send = &all, .recv = &all});
  }
  void barrier() const { run({.kind = ANYNPU_BARRIER}); }

  // The future gives the peer.
  std::future<int> post(bool is_send, int peer, int tag, std::vector<int32_t>& data) const {
    const auto promise = std::make_shared<std::promise<int>>();
    group->post({is_send ? 1 : 0, peer, tag, ANYNPU_INT32, {data.data(), data.size()}}, context,
                [promise](int from, const std::exception_ptr& error) {
                  error ? promise->set_exception(error) : promise->set_value(from);
                });
    return promise->get_future();
  }
  int wait(std::future<int> message) const {
    const auto ended = [&] {
      return message.wait_for(Milliseconds(0)) == std::future_status::ready;
    };
    while (!ended()) group->progress(ended, Milliseconds(100));
    return message.get();
  }

  int index;
  std::shared_ptr<Group> group;
  Context context;
};

// Messages name rank r as 10 + r.
class Job {
 public:
  // `hosts` gives, for each rank, the lowest rank on its host.
  explicit Job(std::vector<int> hosts, std::vector<const Plugin*> plugins = {&host_plugin()})
      : network(static_cast<int>(hosts.size())),
        hosts_(std::move(hosts)),
        plugins_(std::move(plugins)),
        together_(size()) {
    static const std::vector<int>* current = nullptr;
    current = &hosts_;
    const_cast<Plugin&>(host_plugin()).comm.partition = [](const anynpu_comm_config*,
                                                           int32_t* island) {
      std::ranges::copy(*current, island);
      return ANYNPU_OK;
    };
  }

  [[nodiscard]] int size() const { return static_cast<int>(hosts_.size()); }
  // Outside the group.
  void wait_for_all() { together_.arrive_and_wait(); }

  // No group is destroyed until all ranks have returned, unless `body` does so.
  void run(const std::function<void(Rank&)>& body) {
    GroupOptions options{.size = size(),
                         .timeout = std::chrono::minutes(5),
                         .store = std::make_shared<MemoryStore>()};
    for (int rank = 0; rank < size(); ++rank) options.labels.push_back(10 + rank);
    std::vector<std::jthread> threads;
    for (int index = 0; index < size(); ++index) {
      options.rank = index;
      options.connect = [this, index] { return network.connect(index); };
      threads.emplace_back([&, options] {
        const Plugin& plugin = *plugins_[options.rank % plugins_.size()];
        const Stream stream(plugin, 0);
        const DeviceGuard guard(plugin, 0);
        Rank rank{options.rank, Group::create(plugin, options), stream.context()};
        wait_for_all();
        try {
          body(rank);
        } catch (const std::exception& error) {
          ADD_FAILURE() << "rank " << rank.index << ": " << error.what();
        }
        wait_for_all();
      });
    }
  }

  MemoryNetwork network;

 private:
  std::vector<int> hosts_;
  std::vector<const Plugin*> plugins_;
  std::barrier<> together_;
};

// The text of the error that `body` throws.
inline std::string error_of(anynpu_status status, const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), status) << error.what();
    return error.what();
  }
  return "no error";
}

}  // namespace anynpu::test
