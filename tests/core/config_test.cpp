#include "anynpu/config.h"

#include <random>

#include "tests/core/scratch.h"

namespace anynpu::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr std::string_view kClean = R"(plugin: Ascend
plugins:
  ASCEND:
    library: ./lib/x.so
    options: {sdk_path: /opt/cann}
dump: {dir: dump, ops: [matmul, all_reduce], tensors: yes, max_mib: 5}
)";

std::string replaced(std::string_view text, char old, std::string_view with) {
  std::string result;
  for (const char c : text) result += c == old ? with : std::string_view(&c, 1);
  return result;
}

std::string utf16(std::string_view text, bool big_endian) {
  std::string result = big_endian ? "\xFE\xFF" : "\xFF\xFE";
  for (const char c : text) result += big_endian ? std::string{'\0', c} : std::string{c, '\0'};
  return result;
}

std::string utf32(std::string_view text, bool big_endian) {
  return utf16(utf16(text, big_endian).substr(2), big_endian).substr(2);
}

std::string repeated(std::string_view text, size_t count) {
  return replaced(std::string(count, '*'), '*', text);
}

TEST(Config, LoadsTheSameHoweverItWasSaved) {
  const std::string clean(kClean);
  const std::string windows = replaced(clean, '\n', "\r\n");
  for (const std::string& text :
       {clean, windows, "\xEF\xBB\xBF" + windows, utf16(windows, false), utf16(clean, true),
        replaced(clean, '\n', "  # note\n\n"), "---\n" + clean + "...\n", clean + "---\n",
        utf32(clean, false), utf32(windows, true), utf16(clean, false).substr(2),
        "# note\r" + clean, utf16("# note\r" + replaced(clean, '\n', "\r"), false),
        replaced(clean, '\n', "\r"), clean.substr(0, clean.size() - 1)}) {
    SCOPED_TRACE(text);
    const Scratch scratch;
    const Config config = load_config(scratch.write(text));
    EXPECT_EQ(config.plugin.value, "ascend");
    EXPECT_EQ(config.plugins.at("ascend").library->value, scratch.folder() / "lib/x.so");
    EXPECT_EQ(config.plugins.at("ascend").options.at("sdk_path").value, "/opt/cann");
    EXPECT_EQ(config.dump->dir, scratch.folder() / "dump");
    EXPECT_THAT(config.dump->ops, ElementsAre("matmul", "all_reduce"));
    EXPECT_TRUE(config.dump->tensors);
    EXPECT_EQ(config.dump->max_mib, 5);
  }
}

TEST(Config, EmptySectionsMeanTheDefaults) {
  for (const char* text : {"", "# nothing\n", "---\n", "plugin:\nplugins:\ndump:\n", "dump: {}",
                           "plugins:\n  cpu:\n    library:\n    options:\n"}) {
    const Config config = load_config(Scratch().write(text));
    EXPECT_EQ(config.plugin.value, "cpu") << text;
    EXPECT_FALSE(config.dump) << text;
  }
}

TEST(Config, ValuesMayBeQuotedOrWrapped) {
  for (const std::string value :
       {"\"a b\"", "'a b' # it's \"so", "a\n    b", "\"a\n    b\"", ">-\n    a\n    b"}) {
    const Scratch scratch;
    const Config config = load_config(scratch.write("dump:\n  dir: " + value + "\nplugin: ascend"));
    EXPECT_EQ(config.dump->dir, scratch.folder() / "a b") << value;
    EXPECT_EQ(config.plugin.value, "ascend") << value;
  }
}

TEST(Config, ErrorsNameTheLineAndTheCause) {
  const std::pair<std::string, std::string> cases[] = {
      {"plugin: cpu\nplugn: x", ":2: plugn: unknown key 'plugn'; expected one of: plugin, plugins"},
      {"plugin: cpu\n\nplugin: cpu", ":3: plugin: repeated key 'plugin', first set at"},
      {"plugins:\n  cpu:\n  CPU:", ":3: plugins.CPU: repeated key 'cpu'"},
      {"plugins:\n  cpu:\n    option: {}", ":3: plugins.cpu.option: unknown key"},
      {"plugins:\n  cpu:\n    options:\n      a: [1]",
       ":4: plugins.cpu.options.a: expected a single"},
      {"plugin: [cpu]", ":1: plugin: expected a single value"},
      {"plugin:cpu", ":1: the config: expected 'key: value' entries"},
      {"plugin: cpu\ndump: {dir: x", ":2: invalid YAML"},
      {"plugin: cpu\n---\nplugin: ascend", ":3: invalid YAML: expected a single YAML document"},
      {"plugins:\n  cpu:\n\toptions:", "YAML indents with spaces"},
      {"plugin:\u00a0cpu\nplugins:", "no-break spaces"},
      {"dump:\n  dir: \"x\nplugin: ascend\n", ":2: invalid YAML: this value runs to the end"},
      {"dump:\n  dir: 'x\nplugin: ascend", ":2: invalid YAML: this value runs to the end"},
      {"plugin: cpu\ndump:\n  dir: \"x\n# note\n", ":3: invalid YAML: this value runs to the end"},
      {"dump: {dir: \"x}\nplugin: ascend\n", ":1: invalid YAML: this value runs to the end"},
      {utf16("dump:\n  dir: \"x\nplugin: ascend\n", false), ":2: invalid YAML: this value runs"},
      {"dump:\n  dir: \"x\nplugin: ascend\n# 19\"\n",
       ":2: invalid YAML: this value takes in the key on line 3"},
      {"dump:\n  dir: >\n    x\n    tensors: true\n",
       ":2: invalid YAML: this value takes in the key on line 4"},
      {"plugins: {cpu: {options: {avx512:false}}}",
       ":1: plugins.cpu.options.avx512:false: expected 'key: value'"},
      {"plugins: {cpu: {options: {avx512=false}}}", "expected 'key: value'"},
      {"dump:\n\x04\nplugin: ascend\n", ":2: invalid YAML: control character 0x04"},
      {"plugins:\n  ascend:\n    options:\n      plugin: ascend",
       ":4: plugins.ascend.options.plugin: expected this key with no indentation"},
      {",", ":1: invalid YAML"},
      {"dump: {tensors: true}", ":1: dump: expected a 'dir'"},
      {"dump:\n  tensors: maybe", ":2: dump.tensors: expected true or false, got 'maybe'"},
      {"dump:\n  max_mib: 1.5", ":2: dump.max_mib: expected a decimal integer"},
      {"dump:\n  max_mib: 0", ":2: dump.max_mib: max_mib is 0"},
      {"dump:\n  ops: [matmol]", ":2: dump.ops: unknown op 'matmol'; expected one of: copy"},
      {"dump:\n  ops: matmul", ":2: dump.ops: expected a list"},
      {"plugins: &a {cpu: *a}", "unknown key 'cpu'"},
      {std::string(200'000, '['), ":1: invalid YAML: nested too deeply"},
      {repeated("- ", 100'000), ":1: invalid YAML: nested too deeply"},
      {std::string((1 << 20) + 1, '#'), ": the config is too large; expected at most 1 MiB"},
  };
  for (const auto& [text, message] : cases) {
    const Scratch scratch;
    const std::string error = error_of([&] { load_config(scratch.write(text)); });
    EXPECT_THAT(error, HasSubstr(message));
    EXPECT_THAT(error, testing::StartsWith(scratch.folder() / "config.yaml"));
  }
}

TEST(Config, NamesAFileThatCannotBeRead) {
  EXPECT_THAT(error_of([] { load_config("/no/such.yaml"); }),
              HasSubstr("/no/such.yaml: cannot read the config: No such file"));
  EXPECT_THAT(error_of([] { load_config("/"); }), HasSubstr("Is a directory"));
  EXPECT_THAT(error_of([] { load_config("/dev/zero"); }), HasSubstr("too large"));
}

TEST(Config, DamagedTextLoadsOrIsRefusedByName) {
  std::mt19937 random(1);
  constexpr std::string_view kSymbols = "{}[]:,-?&*!|>'\"#\n\t \\%@a\xff";
  const Scratch scratch;
  for (int trial = 0; trial < 500; ++trial) {
    std::string text(kClean);
    for (int edit = 0; edit < 3; ++edit) {
      text[random() % text.size()] = kSymbols[random() % kSymbols.size()];
    }
    EXPECT_THAT(error_of([&] { load_config(scratch.write(text)); }),
                testing::AnyOf("no error", HasSubstr("config.yaml:")));
  }
}

}  // namespace
}  // namespace anynpu::test
