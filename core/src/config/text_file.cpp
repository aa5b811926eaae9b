#include "config/text_file.h"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <boost/locale/encoding_utf.hpp>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "anynpu/error.h"

namespace anynpu {
namespace {

constexpr size_t kMaxBytes = size_t{1} << 20;

std::string read_limited(const std::filesystem::path& file) {
  const std::unique_ptr<FILE, int (*)(FILE*)> stream(std::fopen(file.c_str(), "rbe"), std::fclose);
  std::string bytes(kMaxBytes + 1, '\0');
  if (stream) bytes.resize(std::fread(bytes.data(), 1, bytes.size(), stream.get()));
  if (!stream || std::ferror(stream.get()) != 0) {
    fail(ANYNPU_INVALID_ARGUMENT, "{}: cannot read the config: {}", file.string(),
         std::generic_category().message(errno));
  }
  if (bytes.size() > kMaxBytes) {
    fail(ANYNPU_INVALID_ARGUMENT, "{}: the config is too large; expected at most 1 MiB",
         file.string());
  }
  return bytes;
}

template <typename Unit>
std::string from_units(std::string_view bytes) {
  const bool big_endian = bytes[0] == '\0' || bytes[0] == '\xFE';
  std::basic_string<Unit> units(bytes.size() / sizeof(Unit), 0);
  for (size_t i = 0; i < units.size() * sizeof(Unit); ++i) {
    const size_t place = big_endian ? sizeof(Unit) - 1 - (i % sizeof(Unit)) : i % sizeof(Unit);
    units[i / sizeof(Unit)] |= static_cast<Unit>(static_cast<uint8_t>(bytes[i])) << (8 * place);
  }
  return boost::locale::conv::utf_to_utf<char>(units);
}

// YAML 1.2, section 5.2: the first character is a byte order mark or ASCII. yaml-cpp does this too,
// but does not show the text, in which it misses lone CRs.
std::string as_utf8(const std::string& bytes) {
  const std::string head = bytes.substr(0, 4);
  if (head.find(std::string(2, '\0')) != std::string::npos) return from_units<char32_t>(bytes);
  if (head.find_first_of(std::string_view("\0\xFE", 2)) < 2) return from_units<char16_t>(bytes);
  return bytes;
}

}  // namespace

std::string read_config_text(const std::filesystem::path& file) {
  std::string text = as_utf8(read_limited(file));
  boost::replace_all(text, "\r\n", "\n");
  std::ranges::replace(text, '\r', '\n');
  // YAML forbids these, and yaml-cpp takes one of them for the end of the file.
  const auto control =
      std::ranges::find_if(text, [](uint8_t c) { return c < ' ' && c != '\n' && c != '\t'; });
  if (control != text.end()) {
    fail(ANYNPU_INVALID_ARGUMENT, "{}:{}: invalid YAML: control character {:#04x}", file.string(),
         std::count(text.begin(), control, '\n') + 1, static_cast<int>(*control));
  }
  return text;
}

}  // namespace anynpu
