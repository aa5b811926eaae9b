// Opens a vendor's SDK at run time and fills one table of functions per library. Header-only;
// needs Boost.DLL.
//
// A plugin declares the SDK's types under the SDK's names, in a namespace of its own, and lists
// what it uses. sdk_check.h checks the same lists against the SDK's real headers.
//
//   using xrtStatus = int32_t;
//   using xrtQueue = struct Queue*;
//
//   #define XRT_CONSTANTS(X) X(xrtStatus, XRT_SUCCESS, 0)
//   #define XRT_FUNCTIONS(X) X(kRequired, xrtStatus(xrtQueue), xrtSync_V2, xrtSync)
//
//   XRT_CONSTANTS(ANYNPU_SDK_CONSTANT)
//   ANYNPU_SDK_TABLE(Xrt, XRT_FUNCTIONS);
//
// A function's row holds kRequired or kOptional, its type, and its names in order of preference.
// The first name is the table's member.
#pragma once

#include <dlfcn.h>

#include <boost/dll/shared_library.hpp>
#include <cstdlib>
#include <filesystem>
#include <initializer_list>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "anynpu/error.h"

namespace anynpu::sdk {

enum class Need { kRequired, kOptional };

// Where an SDK's libraries may be. An empty folder stands for the system's library path.
struct Places {
  std::vector<std::filesystem::path> folders;
  std::string remedy;  // ends every message about a missing library or function
};

// How an SDK is installed.
struct Installation {
  const char* sdk;                      // as "Neuware"
  const char* setting;                  // as "plugins.<name>.options.sdk_path"
  std::vector<const char*> variables;   // environment variables that hold the SDK's root
  std::vector<const char*> roots;       // where the root usually is
  std::vector<const char*> subfolders;  // of the root, as "lib64"

  // A root from the config is the only one tried, so that a typo never loads another SDK.
  [[nodiscard]] Places places(const std::optional<std::string>& configured_root) const {
    Places places{.remedy = std::format("Set {} in the config to the folder of {}", setting, sdk)};
    const auto add = [&](const std::filesystem::path& root) {
      for (const char* subfolder : subfolders) places.folders.push_back(root / subfolder);
    };
    if (configured_root) {
      add(*configured_root);
      return places;
    }
    for (const char* variable : variables) {
      places.remedy += std::format(", or set {}", variable);
      const char* root = std::getenv(variable);
      if (root != nullptr && root[0] == '/') add(root);  // never the working folder
    }
    places.folders.emplace_back();
    for (const char* root : roots) add(root);
    return places;
  }
};

// A library stays loaded for the life of the process: SDKs start threads and register exit hooks.
class Library {
 public:
  // Opens the first of the files that exists, trying the places in turn. `global` lends its
  // symbols to libraries opened later, for SDKs that leave out their own dependencies.
  static Library open(const Places& places, std::initializer_list<std::string_view> files,
                      bool global = false) {
    std::string tried;
    if (auto library = search(places, files, global, tried)) return *std::move(library);
    fail(ANYNPU_UNAVAILABLE, "could not load {}. Tried:\n{}{}.", join(files), tried, places.remedy);
  }

  // The same for a library that an SDK may lack.
  static std::optional<Library> find(const Places& places,
                                     std::initializer_list<std::string_view> files,
                                     bool global = false) {
    std::string tried;
    return search(places, files, global, tried);
  }

  [[nodiscard]] std::filesystem::path path() const { return handle_.location(); }

  // For the SDK's other libraries, so that they come from the same installation.
  [[nodiscard]] Places beside() const {
    return {.folders = {path().parent_path()}, .remedy = remedy_};
  }

  [[nodiscard]] const std::string& remedy() const { return remedy_; }

  // Looks in this library and its dependencies only. Null if the name is not there.
  template <typename Signature>
  [[nodiscard]] Signature* function(const std::string& name) const {
    return handle_.has(name) ? &handle_.get<Signature>(name) : nullptr;
  }

 private:
  static std::optional<Library> search(const Places& places,
                                       std::initializer_list<std::string_view> files, bool global,
                                       std::string& tried) {
    namespace load_mode = boost::dll::load_mode;
    const auto mode = load_mode::rtld_lazy | load_mode::search_system_folders |
                      (global ? load_mode::rtld_global : load_mode::rtld_local) |
                      static_cast<load_mode::type>(RTLD_NODELETE);
    for (const auto& folder : places.folders) {
      for (const std::string_view file : files) {
        Library library;
        library.remedy_ = places.remedy;
        std::error_code error;
        library.handle_.load(folder / file, mode, error);
        if (!error) return library;
        const char* reason = dlerror();
        const std::string cause = reason != nullptr ? reason : error.message();
        // Going on would hide the real cause, or load a second copy of the SDK.
        if (!folder.empty() && std::filesystem::exists(folder / file, error)) {
          fail(ANYNPU_UNAVAILABLE, "found {} but could not load it: {}. {}.",
               (folder / file).string(), cause, places.remedy);
        }
        tried +=
            std::format("  {}{}\n", folder.empty() ? "the system's library path: " : "", cause);
      }
    }
    return std::nullopt;
  }

  boost::dll::shared_library handle_;
  std::string remedy_;
};

template <typename Signature>
class Function;

// One slot of a table. It knows the name under which it was found, for messages.
template <typename Result, typename... Parameters>
class Function<Result(Parameters...)> {
 public:
  using Signature = Result(Parameters...);

  // `names` is "a, b, c".
  void load(std::span<const Library> libraries, Need need, std::string_view names) {
    pointer_ = nullptr;
    for (const auto word : std::views::split(names, ',')) {
      name_.assign(word.begin(), word.end());
      std::erase(name_, ' ');
      for (const Library& library : libraries) {
        pointer_ = library.function<Signature>(name_);
        if (pointer_ != nullptr) return;
      }
    }
    name_ = names;
    if (need == Need::kOptional) return;
    std::vector<std::string> paths;
    for (const Library& library : libraries) paths.push_back(library.path().string());
    fail(ANYNPU_UNAVAILABLE, "{} is missing from {}: the SDK may be too old. {}.", names,
         join(paths), libraries.front().remedy());
  }

  explicit operator bool() const { return pointer_ != nullptr; }
  [[nodiscard]] const std::string& name() const { return name_; }

  [[nodiscard]] Result operator()(Parameters... arguments) const {
    if (pointer_ == nullptr) fail(ANYNPU_UNSUPPORTED, "the installed SDK lacks {}", name_);
    return pointer_(arguments...);
  }

 private:
  Signature* pointer_ = nullptr;
  std::string name_;
};

}  // namespace anynpu::sdk

// NOLINTBEGIN(bugprone-macro-parentheses)
#define ANYNPU_SDK_CONSTANT(type, name, value) \
  inline constexpr auto name = static_cast<type>(value);

#define ANYNPU_SDK_MEMBER(need, signature, name, ...) ::anynpu::sdk::Function<signature> name;
#define ANYNPU_SDK_LOAD(need, signature, name, ...) \
  name.load(libraries, ::anynpu::sdk::Need::need, #name __VA_OPT__(", " #__VA_ARGS__));

// A struct with a Function for each row. load() takes one library, or the several over which an
// SDK has spread the functions.
#define ANYNPU_SDK_TABLE(Table, FUNCTIONS)                                                      \
  struct Table {                                                                                \
    FUNCTIONS(ANYNPU_SDK_MEMBER)                                                                \
    void load(std::span<const ::anynpu::sdk::Library> libraries) { FUNCTIONS(ANYNPU_SDK_LOAD) } \
    void load(const ::anynpu::sdk::Library& library) { load({&library, 1U}); }                  \
  }
// NOLINTEND(bugprone-macro-parentheses)
