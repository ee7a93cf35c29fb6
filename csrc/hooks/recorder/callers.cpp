#include "hooks/recorder/callers.h"

#include <c10/core/Allocator.h>
#include <dlfcn.h>
#include <execinfo.h>

#include <string>
#include <string_view>
#include <unordered_map>

namespace memstow::recorder {
namespace {

std::string_view library_of(const void* address) {
  // dladdr also searches the library's symbols, which takes half a millisecond in PyTorch's.
  thread_local std::unordered_map<const void*, std::string> known;
  const auto [entry, is_new] = known.try_emplace(address);
  Dl_info found;
  if (is_new && dladdr(address, &found) && found.dli_fname) entry->second = found.dli_fname;
  return entry->second;
}

std::string_view folder_of(std::string_view path) { return path.substr(0, path.rfind('/')); }

}  // namespace

bool is_called_by_extension() {
  static const std::string own(library_of(reinterpret_cast<void*>(&is_called_by_extension)));
  static const std::string python(library_of(dlsym(RTLD_DEFAULT, "PyEval_EvalCode")));
  static const std::string torch(
      folder_of(library_of(reinterpret_cast<void*>(&c10::GetAllocator))));
  constexpr int kMostFrames = 32;
  void* frames[kMostFrames];
  const int count = backtrace(frames, kMostFrames);
  bool is_past_own = false;
  for (int index = 0; index < count; ++index) {
    const std::string_view library = library_of(frames[index]);
    if (library == python || (library == own && is_past_own)) return false;
    if (library != own && folder_of(library) != torch) return true;
    is_past_own |= library != own;
  }
  return false;
}

}  // namespace memstow::recorder
