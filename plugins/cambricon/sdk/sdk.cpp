#include "plugins/cambricon/sdk/sdk.h"

#include <memory>

namespace anynpu::cambricon {
namespace {

constexpr int kOldestRuntime = 6;

const Neuware* loaded = nullptr;  // never freed: watchdogs may still run at exit

std::string dotted(const Version& version) {
  return std::format("{}.{}.{}", version[0], version[1], version[2]);
}

template <typename Signature>
Version version_from(const sdk::Function<Signature>& query) {
  Version version{};
  if constexpr (std::is_same_v<Signature, void(int*, int*, int*)>) {
    query(&version[0], &version[1], &version[2]);
  } else if (const auto code = query(&version[0], &version[1], &version[2]); int(code) != 0) {
    throw error_of(query.name(), code);
  }
  return version;
}

// Older runtimes name most calls differently, so this comes before the table is filled.
void require_recent(const sdk::Library& runtime) {
  auto* query = runtime.function<cnrtRet_t(int*, int*, int*)>("cnrtGetLibVersion");
  Version version{};
  if (query == nullptr || query(&version[0], &version[1], &version[2]) != cnrtRet_t{}) return;
  if (version[0] >= kOldestRuntime) return;
  fail(ANYNPU_UNAVAILABLE, "{} is CNRT {}; expected {} or later (CNToolkit 3 or 4). {}.",
       runtime.path().string(), dotted(version), kOldestRuntime, runtime.remedy());
}

template <typename Code>
std::string failure_text(const std::string& call, Code code, const char* text) {
  return std::format("{} failed with code {}: {}", call, static_cast<int>(code),
                     text != nullptr ? text : "no description");
}

}  // namespace

void load_neuware() {
  const sdk::Installation installation{.sdk = "Neuware",
                                       .setting = "plugins.cambricon.options.sdk_path",
                                       .variables = {"NEUWARE_HOME"},
                                       .roots = {"/usr/local/neuware"},
                                       .subfolders = {"lib64"}};
  const sdk::Places places = installation.places(support::text_option("sdk_path"));
  // Neuware's libraries have no search path of their own, so each is loaded before those that need
  // it. These may instead come with the driver, where the loader finds them by itself.
  for (const char* dependency : {"libcndev.so", "libcnbin.so", "libcndrv.so"}) {
    sdk::Library::find(places, {dependency});
  }
  const auto runtime = sdk::Library::open(places, {"libcnrt.so"});
  require_recent(runtime);
  const auto collectives = sdk::Library::open(places, {"libcncl.so"});
  const auto kernels = sdk::Library::open(places, {"libcnnl.so"});

  auto tables = std::make_unique<Neuware>();
  tables->Cnrt::load(runtime);
  tables->Cncl::load(collectives);
  tables->Cnnl::load(kernels);
  Neuware& sdk = *tables;
  delete std::exchange(loaded, tables.release());

  sdk.cncl_version = version_from(sdk.cnclGetLibVersion);
  sdk.description = std::format(
      "CNRT: {} ({})\nCNCL: {} ({})\nCNNL: {} ({})\n", dotted(version_from(sdk.cnrtGetLibVersion)),
      runtime.path().string(), dotted(sdk.cncl_version), collectives.path().string(),
      dotted(version_from(sdk.cnnlGetLibVersion)), kernels.path().string());

  unsigned devices = 0;
  call(&Cnrt::cnrtGetDeviceCount, &devices);
  if (devices == 0) {
    fail(ANYNPU_UNAVAILABLE,
         "CNRT sees no MLU. Check the driver, CN_VISIBLE_DEVICES and MLU_VISIBLE_DEVICES.");
  }
  sdk.device_count = static_cast<int>(devices);
  sdk.has_bfloat16 = device_attribute(cnrtAttrBF16ComputingSupported, 0) != 0;
  sdk.is_mlu300 = device_attribute(cnrtAttrComputeCapabilityMajor, 0) == 3;
}

const Neuware& neuware() { return *loaded; }

Error error_of(const std::string& call, cnrtRet_t code) {
  (void)neuware().cnrtGetLastError();  // or another user of CNRT would find it there
  const anynpu_status status = code == cnrtErrorNoMem      ? ANYNPU_OUT_OF_MEMORY
                               : code == cnrtErrorNoDevice ? ANYNPU_UNAVAILABLE
                                                           : ANYNPU_DEVICE_ERROR;
  return Error(status, failure_text(call, code, neuware().cnrtGetErrorStr(code)));
}

Error error_of(const std::string& call, cnclResult_t code) {
  return Error(code == CNCL_RET_ERR_CNRT_MALLOC ? ANYNPU_OUT_OF_MEMORY : ANYNPU_DEVICE_ERROR,
               failure_text(call, code, neuware().cnclGetErrorStr(code)));
}

Error error_of(const std::string& call, cnnlStatus_t code) {
  const std::string text = failure_text(call, code, neuware().cnnlGetErrorString(code));
  if (code == CNNL_STATUS_BAD_PARAM || code == CNNL_STATUS_ARCH_MISMATCH ||
      code == CNNL_STATUS_NOT_SUPPORTED) {
    return {ANYNPU_UNSUPPORTED, text};  // it has no kernel for these arguments
  }
  return Error(code == CNNL_STATUS_ALLOC_FAILED ? ANYNPU_OUT_OF_MEMORY : ANYNPU_DEVICE_ERROR, text);
}

int current_device() {
  int device = 0;
  call(&Cnrt::cnrtGetDevice, &device);
  return device;
}

int device_attribute(cnrtDeviceAttr_t attribute, int device) {
  int value = 0;
  call(&Cnrt::cnrtDeviceGetAttribute, &value, attribute, device);
  return value;
}

}  // namespace anynpu::cambricon
