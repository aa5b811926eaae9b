#include "group/comm_setup.h"

namespace anynpu::group {
namespace {

// The callbacks of one call into the plugin.
struct LentStore {
  template <typename Body>
  anynpu_status attempt(anynpu_status failure, const Body& body) {
    try {
      body();
      return ANYNPU_OK;
    } catch (const std::exception& thrown) {
      error = thrown.what();
      return failure;
    }
  }
  static anynpu_status set(void* user, const char* key, const void* value, size_t bytes) {
    auto& self = *static_cast<LentStore*>(user);
    return self.attempt(ANYNPU_PEER_FAILED, [&] {
      self.setup.store.set(self.setup.prefix + key, {static_cast<const char*>(value), bytes});
    });
  }
  static anynpu_status get(void* user, const char* key, const void** value, size_t* bytes) {
    auto& self = *static_cast<LentStore*>(user);
    return self.attempt(ANYNPU_TIMEOUT, [&] {
      self.value = self.setup.store.get(self.setup.prefix + key, self.setup.timeout);
      *value = self.value.data();
      *bytes = self.value.size();
    });
  }

  const CommSetup& setup;
  std::string value;
  std::string error;
};

template <typename Result>
void call_with_store(const CommSetup& setup,
                     anynpu_status (*slot)(const anynpu_comm_config*, Result*), Result* result) {
  LentStore lent{setup};
  const anynpu_comm_config config{
      .rank = setup.place.rank,
      .size = setup.place.size(),
      .labels = setup.place.labels.data(),
      .timeout_ms = setup.timeout.count(),
      .rendezvous = {.user = &lent, .set = LentStore::set, .get = LentStore::get}};
  try {
    setup.plugin.check(slot(&config, result));
  } catch (const Error& error) {
    if (lent.error.empty()) throw;
    fail(error.status(), "{}: {}", error.what(), lent.error);
  }
}

}  // namespace

std::vector<int> CommSetup::partition() const {
  std::vector<int> islands(place.size());
  if (plugin.comm.partition != nullptr && place.size() > 1) {
    call_with_store(*this, plugin.comm.partition, islands.data());
  }
  return islands;
}

anynpu_comm* CommSetup::create() const {
  anynpu_comm* comm = nullptr;
  call_with_store(*this, plugin.comm.create, &comm);
  return comm;
}

}  // namespace anynpu::group
