#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

// What the kernel says of this process's mappings and pages, and a way to replace them.
namespace memstow::offload {

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }

 private:
  int number_;
};

// A mapping that is made apart, and then takes the place of other pages in one step.
class Mapping {
 public:
  Mapping() = default;
  // Resident memory, whose huge pages will stay whole at `target`.
  static Mapping of_memory(const char* target, std::size_t bytes) noexcept;
  static Mapping of_file(int file, std::size_t offset, std::size_t bytes, bool is_shared) noexcept;
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), bytes_(other.bytes_) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(data_, other.data_), std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  explicit operator bool() const { return data_; }
  char* data() const { return data_; }
  bool move_to(char* target) noexcept;

 private:
  Mapping(void* data, std::size_t bytes);

  char* data_ = nullptr;
  std::size_t bytes_ = 0;
};

// Replaces pages by untouched memory.
bool map_blank(char* data, std::size_t bytes, bool is_huge) noexcept;
// Reads a file's pages into a mapping of it. False if the file cannot be read.
bool populate(char* data, std::size_t bytes) noexcept;
// How many bytes of a mapped file are in the page cache.
std::size_t cached_bytes(char* data, std::size_t bytes) noexcept;

// /proc/self/pagemap. Its calls allocate nothing, so they may be made during a pause.
class PageMap {
 public:
  PageMap();
  // Whether any of these pages has contents of its own, and not a file's or none. In a private
  // mapping of a file, that means it has been written to. True if the kernel will not say.
  bool has_own_pages(const char* data, std::size_t bytes) const noexcept;
  bool is_available() const { return bool(file_); }

 private:
  Descriptor file_;
};

struct ResidentSet {
  std::int64_t anonymous_bytes = 0, file_bytes = 0;
};
ResidentSet read_resident_set();

// A line of /proc/self/maps that has a file behind it.
struct FileMapping {
  std::uintptr_t first, end;
  bool is_private_and_writable;
  std::size_t offset;
  ino_t inode;
  std::string path;
};
// In the order of their addresses.
std::vector<FileMapping> read_file_mappings();
const FileMapping* mapping_at(const std::vector<FileMapping>& mappings, const char* address);

}  // namespace memstow::offload
