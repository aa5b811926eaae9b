#include "backend/rendezvous.h"

#include <map>
#include <random>
#include <vector>

#include "backend/interrupts.h"

namespace anynpu::torch_ext {
namespace {

std::string random_name() {
  std::random_device random;
  return std::format("anynpu/{:08x}{:08x}/", random(), random());
}

std::string join_key(int rank) { return std::format("anynpu/join/{}", rank); }
std::string flags_key(const std::string& prefix, int rank) {
  return std::format("{}flags/{}", prefix, rank);
}

// Rank 0's side. Each other rank publishes a key for the reply, gets the new prefix there, and
// writes its flags under that prefix. Only the flags count, as a reply key may be left from an
// earlier group.
Handshake lead_handshake(PolledStore& store, std::span<const int> global_ranks, char flags,
                         Milliseconds timeout) {
  Handshake agreed{.prefix = random_name(), .flags = std::string(global_ranks.size(), flags)};
  std::map<int, std::string> missing;  // with the latest reply key of each
  for (int rank = 1; rank < std::ssize(global_ranks); ++rank) missing[rank];

  const auto has_joined = [&](int rank, std::string& answered) {
    const auto theirs =
        answered.empty() ? std::nullopt : store.find(flags_key(agreed.prefix, rank));
    if (theirs) {
      agreed.flags[rank] = theirs->at(0);
    } else if (const auto reply_key = store.find(join_key(rank));
               reply_key && *reply_key != answered) {
      answered = *reply_key;
      store.set(answered, agreed.prefix);
    }
    return theirs.has_value();
  };
  const auto all_have_joined = [&] {
    for (auto it = missing.begin(); it != missing.end();) {
      it = has_joined(it->first, it->second) ? missing.erase(it) : std::next(it);
    }
    return missing.empty();
  };
  if (!store.wait(timeout, all_have_joined)) {
    std::vector<std::string> names;
    names.reserve(missing.size());
    for (const auto& entry : missing)
      names.push_back(std::format("rank {}", global_ranks[entry.first]));
    fail(ANYNPU_TIMEOUT, "timed out after {} waiting for {} to join the new group", timeout,
         join(names));
  }
  store.set(agreed.prefix + "flags", agreed.flags);
  return agreed;
}

}  // namespace

bool PolledStore::wait(Milliseconds timeout, const std::function<bool()>& reached) {
  const auto start = Clock::now();
  return poll_until(start + timeout, [&] {
    if (reached()) return true;
    if (Clock::now() > start + kPollInterval) check_peers();
    return false;
  });
}

std::string PolledStore::get(const std::string& key, Milliseconds timeout) {
  std::optional<std::string> value;
  if (!wait(timeout, [&] { return (value = find(key)).has_value(); })) {
    fail(ANYNPU_TIMEOUT, "timed out after {} waiting for '{}' in the store", timeout, key);
  }
  return *value;
}

Handshake handshake(PolledStore& store, int rank, std::span<const int> global_ranks, char flags,
                    Milliseconds timeout) {
  if (rank == 0) return lead_handshake(store, global_ranks, flags, timeout);
  const auto get = [&](const std::string& key, const std::string& awaited) {
    try {
      return store.get(key, timeout);
    } catch (const Error& error) {
      if (error.status() != ANYNPU_TIMEOUT) throw;
      fail(ANYNPU_TIMEOUT, "timed out after {} waiting for {} to join the new group", timeout,
           awaited);
    }
  };
  const std::string reply_key = random_name();
  store.set(join_key(rank), reply_key);
  const std::string prefix = get(reply_key, std::format("rank {}", global_ranks[0]));
  store.set(flags_key(prefix, rank), std::string(1, flags));
  return {prefix,
          get(prefix + "flags", std::format("the ranks that rank {} misses", global_ranks[0]))};
}

}  // namespace anynpu::torch_ext
