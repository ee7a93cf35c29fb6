#include "hooks/recorder/callers.h"

#include <c10/core/Allocator.h>
#include <dlfcn.h>
#include <execinfo.h>

#include <string_view>

namespace memstow::recorder {
namespace {

std::string_view library_of(const void* address) {
  Dl_info found;
  return dladdr(address, &found) && found.dli_fname ? found.dli_fname : "";
}

std::string_view folder_of(std::string_view path) { return path.substr(0, path.rfind('/')); }

}  // namespace

bool is_called_by_extension() {
  static const auto own = library_of(reinterpret_cast<void*>(&is_called_by_extension));
  static const auto python = library_of(dlsym(RTLD_DEFAULT, "PyEval_EvalCode"));
  static const auto torch = folder_of(library_of(reinterpret_cast<void*>(&c10::GetAllocator)));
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
