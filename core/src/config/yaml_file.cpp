#include "config/yaml_file.h"

#include <yaml-cpp/eventhandler.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <sstream>
#include <system_error>

#include "anynpu/error.h"

namespace anynpu {
namespace {

constexpr size_t kMaxBytes = size_t{1} << 20;
constexpr int kMaxDepth = 16;
constexpr size_t kMaxEntries = 256;  // also bounds what aliases can expand to

std::string read_limited(const std::filesystem::path& file) {
  const std::unique_ptr<FILE, int (*)(FILE*)> stream(std::fopen(file.c_str(), "rbe"), std::fclose);
  std::string text(kMaxBytes + 1, '\0');
  if (stream) text.resize(std::fread(text.data(), 1, text.size(), stream.get()));
  if (!stream || std::ferror(stream.get()) != 0) {
    fail(ANYNPU_INVALID_ARGUMENT, "{}: cannot read the config: {}", file.string(),
         std::generic_category().message(errno));
  }
  if (text.size() > kMaxBytes) {
    fail(ANYNPU_INVALID_ARGUMENT, "{}: the config is too large; expected at most 1 MiB",
         file.string());
  }
  // yaml-cpp misses lines that end in a lone CR. Text with a NUL byte is UTF-16 or UTF-32.
  if (text.find_first_of(std::string_view("\n\0", 2)) == std::string::npos) {
    std::ranges::replace(text, '\r', '\n');
  }
  return text;
}

// What an editor doesn't show, and the parser's message doesn't name.
std::string_view invisible_cause(const std::string& text) {
  if (text.find('\t') != std::string::npos) return " (the file has tabs; YAML indents with spaces)";
  if (text.find("\u00a0") != std::string::npos) return " (the file has no-break spaces)";
  return "";
}

// Refuses deep nesting, and a second document, which YAML::Load would silently drop.
class OutlineCheck : public YAML::EventHandler {
 public:
  void OnDocumentStart(const YAML::Mark& mark) override {
    // The parser starts empty documents forever at a token that it can't place.
    if (++documents_ > 2) throw YAML::ParserException(mark, "expected a single YAML document");
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark&, YAML::anchor_t) override {}
  void OnAlias(const YAML::Mark&, YAML::anchor_t) override {}
  void OnScalar(const YAML::Mark& mark, const std::string&, YAML::anchor_t,
                const std::string&) override {
    visit(mark);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t,
                       YAML::EmitterStyle::value) override {
    enter(mark);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t,
                  YAML::EmitterStyle::value) override {
    enter(mark);
  }
  void OnSequenceEnd() override { --depth_; }
  void OnMapEnd() override { --depth_; }

 private:
  void visit(const YAML::Mark& mark) const {
    if (documents_ > 1) throw YAML::ParserException(mark, "expected a single YAML document");
  }
  void enter(const YAML::Mark& mark) {
    visit(mark);
    if (++depth_ > kMaxDepth) {
      throw YAML::ParserException(
          mark, std::format("nested too deeply; expected at most {} levels", kMaxDepth));
    }
  }

  int documents_ = 0;
  int depth_ = 0;
};

}  // namespace

YamlEntry::YamlEntry(const YAML::Node& node, std::string file, std::string path, std::string key,
                     int line)
    : node_(node),
      file_(std::move(file)),
      path_(std::move(path)),
      key_(std::move(key)),
      origin_(std::format("{}:{}", file_, std::max(line, 0) + 1)) {}

YamlEntry YamlEntry::load(const std::filesystem::path& file) {
  const std::string text = read_limited(file);
  try {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    OutlineCheck check;
    while (parser.HandleNextDocument(check)) {
    }
    const YAML::Node root = YAML::Load(text);
    return {root, file.string(), "", "", root.Mark().line};
  } catch (const YAML::Exception& error) {
    fail(ANYNPU_INVALID_ARGUMENT, "{}:{}: invalid YAML: {}{}", file.string(), error.mark.line + 1,
         error.msg, invisible_cause(text));
  }
}

void YamlEntry::refuse(std::string_view problem) const {
  fail(ANYNPU_INVALID_ARGUMENT, "{}: {}: {}", origin_, path_.empty() ? "the config" : path_,
       problem);
}

std::vector<YamlEntry> YamlEntry::entries(std::initializer_list<std::string_view> known) const {
  if (empty()) return {};
  if (!node_.IsMap()) refuse("expected 'key: value' entries, with a space after each colon");
  if (node_.size() > kMaxEntries) refuse(std::format("expected at most {} keys", kMaxEntries));
  std::vector<YamlEntry> result;
  for (const auto& pair : node_) {
    const std::string& key = pair.first.Scalar();
    const YamlEntry entry(pair.second, file_, path_.empty() ? key : path_ + "." + key, key,
                          pair.first.Mark().line);
    if (key.empty()) entry.refuse("expected a name as the key");
    if (known.size() > 0 && std::ranges::find(known, key) == known.end()) {
      entry.refuse(std::format("unknown key '{}'; expected one of: {}", key, join(known)));
    }
    const auto earlier = std::ranges::find(result, key, &YamlEntry::key);
    if (earlier != result.end()) {
      entry.refuse(std::format("repeated key '{}', first set at {}", key, earlier->origin()));
    }
    result.push_back(entry);
  }
  return result;
}

std::vector<YamlEntry> YamlEntry::items() const {
  if (empty()) return {};
  if (!node_.IsSequence()) refuse("expected a list, as in [a, b]");
  if (node_.size() > kMaxEntries) refuse(std::format("expected at most {} items", kMaxEntries));
  std::vector<YamlEntry> result;
  for (const auto& item : node_) result.push_back({item, file_, path_, key_, item.Mark().line});
  return result;
}

Setting YamlEntry::scalar() const {
  constexpr size_t kMaxLength = 4096;
  if (!node_.IsScalar()) refuse("expected a single value");
  const std::string& value = node_.Scalar();
  if (value.size() > kMaxLength || value.find('\0') != std::string::npos) {
    refuse(std::format("expected text of at most {} bytes, with no NUL", kMaxLength));
  }
  return {.value = value, .origin = origin_};
}

}  // namespace anynpu
