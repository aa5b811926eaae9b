#include "config/yaml_file.h"

#include <yaml-cpp/eventhandler.h>

#include <algorithm>
#include <set>
#include <sstream>

#include "anynpu/error.h"
#include "config/text_file.h"

namespace anynpu {
namespace {

constexpr int kMaxDepth = 16;
constexpr size_t kMaxEntries = 256;  // also bounds what aliases can expand to
// yaml-cpp lets the end of the file close a quote. This comment, put last, then lands in a value.
constexpr std::string_view kLastComment = "# anynpu: end of the config";

// What an editor doesn't show, and the parser's message doesn't name.
std::string_view invisible_cause(const std::string& text) {
  if (text.find('\t') != std::string::npos) return " (the file has tabs; YAML indents with spaces)";
  if (text.find("\u00a0") != std::string::npos) return " (the file has no-break spaces)";
  return "";
}

bool starts_with_key(std::string_view line) {
  constexpr std::string_view kNameLetters = "abcdefghijklmnopqrstuvwxyz0123456789_\"'";
  const size_t name = line.find_first_not_of(" \t");
  const size_t colon = line.find_first_not_of(kNameLetters, name);
  if (colon == std::string_view::npos || colon == name) return false;
  return line.substr(colon) == ":" || line.substr(colon).starts_with(": ");
}

// Refuses deep nesting, and what YAML::Load would silently drop: a second document, and keys that
// an earlier value takes in as text.
class OutlineCheck : public YAML::EventHandler {
 public:
  void run(const std::string& text) {
    std::istringstream stream(std::format("{}\n{}\n", text, kLastComment));
    YAML::Parser parser(stream);
    while (parser.HandleNextDocument(*this)) {
    }
    std::istringstream lines(text);
    int number = 0;
    YAML::Mark value;
    for (std::string line; std::getline(lines, line); ++number) {
      if (scalar_lines_.contains(number)) {
        value.line = number;
      } else if (starts_with_key(line)) {
        throw YAML::ParserException(
            value, std::format("this value takes in the key on line {}; expected a closing quote, "
                               "or less indentation there",
                               number + 1));
      }
    }
  }

  void OnDocumentStart(const YAML::Mark& mark) override {
    // The parser starts empty documents forever at a token that it can't place.
    if (++documents_ > 2) throw YAML::ParserException(mark, "expected a single YAML document");
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark&, YAML::anchor_t) override {}
  void OnAlias(const YAML::Mark&, YAML::anchor_t) override {}
  void OnScalar(const YAML::Mark& mark, const std::string&, YAML::anchor_t,
                const std::string& value) override {
    visit(mark);
    scalar_lines_.insert(mark.line);
    if (value.find(kLastComment) != std::string::npos) {
      throw YAML::ParserException(mark, "this value runs to the end; expected a closing quote");
    }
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

  std::set<int> scalar_lines_;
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
  const std::string text = read_config_text(file);
  try {
    OutlineCheck().run(text);
    const YAML::Node root = YAML::Load(text);
    return {root, file.string(), "", "", root.Mark().line};
  } catch (const YAML::Exception& error) {
    const auto last_line = std::ranges::count(text, '\n') + (text.ends_with('\n') ? 0 : 1);
    fail(ANYNPU_INVALID_ARGUMENT, "{}:{}: invalid YAML: {}{}", file.string(),
         std::min<int64_t>(error.mark.line + 1, last_line), error.msg, invisible_cause(text));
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
    // In braces, YAML reads `name:value` and `name=value` as a key with no value.
    if (entry.empty() && key.find_first_of(":= ") != std::string::npos) {
      entry.refuse("expected 'key: value', with a space after the colon");
    }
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
