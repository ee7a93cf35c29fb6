#include "offload/disk.h"

#include <algorithm>
#include <system_error>

namespace memstow::offload {

void Disk::set_folders(std::vector<std::string> folders) {
  if (!std::ranges::is_permutation(folders, folders_))
    error_.reset(), folders_ = std::move(folders);
}

PageFile& Disk::file_in(const std::string& folder, bool is_direct) {
  for (const std::shared_ptr<PageFile>& file : files_) {
    if (file->folder() == folder && file->is_direct() == is_direct) return *file;
  }
  return *files_.emplace_back(std::make_shared<PageFile>(folder, is_direct, forks_));
}

std::shared_ptr<Extent> Disk::take(std::size_t bytes, bool is_direct, bool is_zeroed) noexcept {
  int first_error = 0;
  for (std::size_t tried = 0; !error_ && tried < folders_.size(); ++tried) {
    try {
      return file_in(folders_.front(), is_direct).take(bytes, is_zeroed);
    } catch (const std::system_error& error) {
      first_error = first_error ? first_error : error.code().value();
    } catch (const std::bad_alloc&) {
      first_error = first_error ? first_error : ENOMEM;
    }
    std::ranges::rotate(folders_, folders_.begin() + 1);
  }
  fail(DiskError::kCannotWrite, first_error);
  return nullptr;
}

void Disk::abandon(char* data, std::shared_ptr<Extent> extent) noexcept {
  abandoned_.emplace_back(data, std::move(extent));
}

void Disk::collect() {
  if (!abandoned_.empty()) {
    const std::vector<FileMapping> mappings = read_file_mappings();
    // The process has libraries at the least, so an empty list means that it could not be read.
    std::erase_if(abandoned_, [&](const auto& each) {
      const auto first = reinterpret_cast<std::uintptr_t>(each.first);
      return !mappings.empty() && std::ranges::none_of(mappings, [&](const FileMapping& mapping) {
        return mapping.inode == each.second->file->inode() && mapping.end > first &&
               mapping.first < first + each.second->run.size();
      });
    });
  }
  for (const std::shared_ptr<PageFile>& file : files_) file->collect();
  std::erase_if(files_, [&](const std::shared_ptr<PageFile>& file) {
    return file.use_count() == 1 && std::ranges::find(folders_, file->folder()) == folders_.end();
  });
}

std::vector<std::shared_ptr<PageFile>> Disk::cached_files() const {
  std::vector<std::shared_ptr<PageFile>> files = files_;
  std::erase_if(files, [](const auto& file) { return file->is_direct(); });
  return files;
}

void Disk::fail(DiskError::Kind kind, int number) noexcept {
  if (error_ && kind != DiskError::kMayHaveLostWrites) return;
  error_ = {kind, number, folders_.empty() ? "" : folders_.front()};
}

// The parent's files are never closed here, since a daemon may have reused their descriptors.
void Disk::after_fork_in_child() noexcept {
  forks_.after_fork_in_child();
  new (&files_) decltype(files_);
  error_.reset();
  bytes_read = bytes_written = 0;
}

}  // namespace memstow::offload
