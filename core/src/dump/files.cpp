#include "dump/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <system_error>

namespace anynpu {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

[[noreturn]] void throw_errno(const std::filesystem::path& path) {
  throw std::system_error(errno, std::generic_category(), path.string());
}

int create_private(const std::filesystem::path& file) {
  const int fd = open(file.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (fd < 0) throw_errno(file);
  return fd;
}

bool write_all(int fd, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(fd, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    bytes = bytes.subspan(std::max<ssize_t>(written, 0));
  }
  return true;
}

// Types that the format or its older readers lack are stored as bytes, in one more dim.
Json safetensors_entry(const Tensor& tensor, size_t offset) {
  static constexpr auto kNames =
      std::to_array<std::string_view>({"BOOL", "U8", "I8", "U16", "I16", "U32", "I32", "U64", "I64",
                                       "F16", "BF16", "F32", "F64", "F8_E4M3", "F8_E5M2"});
  std::vector shape(tensor.shape, tensor.shape + tensor.dims);
  const bool known = static_cast<size_t>(tensor.dtype) < kNames.size();
  if (!known) shape.push_back(static_cast<int64_t>(size_of(tensor.dtype)));
  return {{"dtype", kNames.at(known ? tensor.dtype : ANYNPU_UINT8)},
          {"shape", shape},
          {"data_offsets", {offset, offset + extent_bytes(tensor)}}};
}

}  // namespace

DumpFiles::DumpFiles(const std::filesystem::path& parent, const std::string& name, size_t max_bytes)
    : folder_(parent / name), room_(max_bytes) {
  for (int attempt = 1; mkdir(folder_.c_str(), 0700) != 0; ++attempt) {
    if (errno != EEXIST) throw_errno(folder_);
    folder_ = parent / std::format("{}.{}", name, attempt);
  }
  lines_ = create_private(folder_ / "calls.jsonl");
}

DumpFiles::~DumpFiles() { close(lines_); }

void DumpFiles::check_room(size_t bytes) const {
  if (bytes > room_) {
    throw std::system_error(std::make_error_code(std::errc::file_too_large),
                            "the next record would pass max_mib");
  }
}

void DumpFiles::append_line(const Json& record) {
  const std::string line = record.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
  check_room(line.size());
  if (!write_all(lines_, std::as_bytes(std::span(line)))) {
    const int cause = errno;
    std::ignore = ftruncate(lines_, static_cast<off_t>(line_bytes_));
    throw std::system_error(cause, std::generic_category(), folder_.string());
  }
  line_bytes_ += line.size();
  room_ -= line.size();
}

void DumpFiles::mark_stopped() const {
  const int fd = open((folder_ / "stopped").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  if (fd >= 0) close(fd);
}

void DumpFiles::write_safetensors(const std::string& name,
                                  const std::vector<NamedTensor>& tensors) {
  Json entries = Json::object();
  size_t data_bytes = 0;
  for (const auto& [key, tensor] : tensors) {
    entries[key] = safetensors_entry(tensor.view, data_bytes);
    data_bytes += extent_bytes(tensor.view);
  }
  std::string header = entries.dump();
  header.resize(round_up(std::ssize(header), 8), ' ');
  const uint64_t header_bytes = header.size();
  const size_t total = sizeof header_bytes + header_bytes + data_bytes;
  check_room(total);

  const std::filesystem::path partial = folder_ / "partial";
  const int fd = create_private(partial);
  bool written = write_all(fd, std::as_bytes(std::span(&header_bytes, 1))) &&
                 write_all(fd, std::as_bytes(std::span(header)));
  for (const auto& [key, tensor] : tensors) {
    written = written && write_all(fd, {tensor.memory.get(), extent_bytes(tensor.view)});
  }
  written = close(fd) == 0 && written && rename(partial.c_str(), (folder_ / name).c_str()) == 0;
  if (!written) {
    const int cause = errno;
    unlink(partial.c_str());
    throw std::system_error(cause, std::generic_category(), folder_.string());
  }
  room_ -= total;
}

}  // namespace anynpu
