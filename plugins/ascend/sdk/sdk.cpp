#include "plugins/ascend/sdk/sdk.h"

#include <vector>

#include "anynpu/plugin_support.h"

namespace anynpu::ascend {
namespace {

using sdk::Library;

// Never destroyed: the host may call during the process's exit.
Sdk& instance() {
  static auto* const opened = new Sdk;
  return *opened;
}

// CANN 9 splits the operators over three libraries, which must not be mixed with the old one.
std::vector<Library> open_operators(const sdk::Places& places) {
  std::vector<Library> libraries{Library::open(places, {"libopapi_math.so", "libopapi.so"})};
  if (libraries.front().path().filename().string().starts_with("libopapi_math")) {
    libraries.push_back(Library::open(places, {"libopapi_nn.so"}));
    if (auto fused = Library::find(places, {"libopapi_transformer.so"})) {
      libraries.push_back(*std::move(fused));
    }
  }
  return libraries;
}

// Returns a line of description for each library.
std::string load_libraries(Sdk& opened) {
  const sdk::Installation installation{
      .sdk = "CANN",
      .setting = "plugins.ascend.options.sdk_path",
      .variables = {"ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"},
      .roots = {"/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest"},
      .subfolders = {"lib64"}};
  const Library runtime = Library::open(installation.places(support::text_option("sdk_path")),
                                        {"libacl_rt.so", "libascendcl.so"});
  const sdk::Places places = runtime.beside();
  const Library hccl = Library::open(places, {"libhccl.so"});
  const Library nnopbase = Library::open(places, {"libnnopbase.so"});
  const std::vector<Library> operators = open_operators(places);
  opened.acl.load(runtime);
  opened.hccl.load(hccl);
  opened.nnopbase.load(nnopbase);
  opened.opapi.load(operators);
  opened.dump.load(runtime);
  if (!opened.dump.aclopStartDumpArgs) {
    if (const auto dump = Library::find(places, {"libascend_dump.so"})) opened.dump.load(*dump);
  }

  std::vector<std::string> operator_paths;
  operator_paths.reserve(operators.size());
  for (const Library& library : operators) operator_paths.push_back(library.path().string());
  return std::format("runtime: {}\nHCCL: {}\noperators: {}\n", runtime.path().string(),
                     hccl.path().string(), join(operator_paths));
}

// Only for people to read, so a failure is shown in its place.
std::string version(const Acl& acl) {
  aclCANNPackageVersion package{};
  const anynpu_status status = support::catch_errors([&] {
    if (acl.aclsysGetVersionStr) {
      std::string name = "runtime";
      call_acl(acl.aclsysGetVersionStr, name.data(), package.version);
    } else {
      call_acl(acl.aclsysGetCANNVersion, ACL_PKG_NAME_CANN, &package);
    }
  });
  return status == ANYNPU_OK ? package.version : std::format("unknown ({})", support::last_error());
}

void start_acl(Sdk& opened) {
  if (opened.is_owner) return;  // an earlier attempt got this far
  const auto json = support::text_option("acl_json");
  if (json && !std::filesystem::is_regular_file(*json)) {
    fail(ANYNPU_INVALID_ARGUMENT, "plugins.ascend.options.acl_json: there is no file {}", *json);
  }
  const aclError code = opened.acl.aclInit(json ? json->c_str() : nullptr);
  opened.is_owner = code == ACL_SUCCESS;
  if (opened.is_owner) return;
  if (code != ACL_ERROR_REPEAT_INITIALIZE) throw acl_error("aclInit", code);
  take_error_text();
  if (json) {
    support::log(ANYNPU_LOG_WARNING,
                 std::format("{} is ignored: another library has already called aclInit", *json));
  }
}

void identify_devices(Sdk& opened) {
  uint32_t count = 0;
  call_acl(opened.acl.aclrtGetDeviceCount, &count);
  if (count == 0) fail(ANYNPU_UNAVAILABLE, "CANN finds no device; see ASCEND_RT_VISIBLE_DEVICES");
  opened.device_count = static_cast<int>(count);

  const char* soc = opened.acl.aclrtGetSocName();
  if (soc == nullptr) throw null_error("aclrtGetSocName");
  opened.soc = soc;
  const Chip* chip = chip_named(soc);
  if (chip == nullptr) {
    fail(ANYNPU_UNAVAILABLE, "the chip is {}; expected an Ascend 910, A2, A3 or 950", soc);
  }
  opened.chip = *chip;
  if (!opened.acl.aclrtStreamAbort) opened.chip.aborts_streams = false;
}

Error with_text(anynpu_status status, const std::string& what) {
  const std::string text = take_error_text();
  return {status, text.empty() ? what : std::format("{}: {}", what, text)};
}

}  // namespace

void open_sdk() {
  Sdk& opened = instance();
  const std::string libraries = load_libraries(opened);
  try {
    start_acl(opened);
    identify_devices(opened);
  } catch (const Error& error) {
    if (error.status() != ANYNPU_DEVICE_ERROR) throw;
    throw Error(ANYNPU_UNAVAILABLE, error.what());
  }
  opened.deterministic = opened.is_owner && support::bool_option("deterministic", true);
  opened.description = std::format("CANN: {}\nchip: {} ({})\nACL started by: {}\n{}",
                                   version(opened.acl), opened.soc, opened.chip.family,
                                   opened.is_owner ? "anynpu" : "another library", libraries);
}

const Sdk& cann() { return instance(); }

std::string take_error_text() {
  const char* pending = cann().acl.aclGetRecentErrMsg();
  std::string text = pending != nullptr ? pending : "";
  text.erase(text.find_last_not_of(" \r\n") + 1);
  return text;
}

Error acl_error(std::string_view function, aclError code) {
  return with_text(
      code == ACL_ERROR_RT_MEMORY_ALLOCATION ? ANYNPU_OUT_OF_MEMORY : ANYNPU_DEVICE_ERROR,
      std::format("{} failed with code {}", function, code));
}

Error hccl_error(std::string_view function, HcclResult code) {
  const char* meaning = cann().hccl.HcclGetErrorString(code);
  return with_text(code == HCCL_E_MEMORY    ? ANYNPU_OUT_OF_MEMORY
                   : code == HCCL_E_TIMEOUT ? ANYNPU_TIMEOUT
                   : code == HCCL_E_REMOTE  ? ANYNPU_PEER_FAILED
                                            : ANYNPU_DEVICE_ERROR,
                   std::format("{} failed with code {} ({})", function, code,
                               meaning != nullptr ? meaning : "unknown"));
}

Error null_error(std::string_view function) {
  return with_text(ANYNPU_DEVICE_ERROR, std::format("{} returned null", function));
}

}  // namespace anynpu::ascend
