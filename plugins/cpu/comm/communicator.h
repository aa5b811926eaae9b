// What the ABI's opaque handle stands for in the cpu plugin.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "anynpu/plugin.h"
#include "plugins/cpu/comm/message_driver.h"
#include "plugins/cpu/comm/peers.h"

struct anynpu_comm {
  explicit anynpu_comm(std::shared_ptr<anynpu::cpu::Peers> attached)
      : peers(std::move(attached)),
        messages(std::make_shared<anynpu::cpu::MessageDriver>(peers)),
        slots(peers->size()),
        factors(peers->size()) {}
  ~anynpu_comm() {
    peers->leave();
    messages->close();
  }
  anynpu_comm(const anynpu_comm&) = delete;
  anynpu_comm& operator=(const anynpu_comm&) = delete;

  std::shared_ptr<anynpu::cpu::Peers> peers;
  std::shared_ptr<anynpu::cpu::MessageDriver> messages;

  // Carried from one Exchange to the next.
  uint64_t next_step = 0;
  uint64_t free_below = 0;  // every rank is known to have released the steps below this
  std::vector<const void*> slots;
  std::vector<double> factors;
};
