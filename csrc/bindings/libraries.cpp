// What the shared libraries of this process link to.
#include <link.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string_view>

#include "bindings/bindings.h"

namespace memstow {
namespace {

// The names of all the symbols that a library imports or exports, one after another.
std::string_view symbol_names(const dl_phdr_info& library) {
  ElfW(Addr) start = 0, size = 0;
  for (int index = 0; index < library.dlpi_phnum; ++index) {
    const ElfW(Phdr) & header = library.dlpi_phdr[index];
    if (header.p_type != PT_DYNAMIC) continue;
    const auto* entry = reinterpret_cast<const ElfW(Dyn)*>(library.dlpi_addr + header.p_vaddr);
    for (; entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == DT_STRTAB) start = entry->d_un.d_ptr;
      if (entry->d_tag == DT_STRSZ) size = entry->d_un.d_val;
    }
  }
  // The loader leaves the address relative where it cannot write, as in the kernel's own library.
  if (start < library.dlpi_addr) start += library.dlpi_addr;
  return {reinterpret_cast<const char*>(start), size};
}

std::vector<std::string> libraries_with_symbol(const std::string& part_of_name) {
  struct Search {
    std::string_view text;
    std::vector<std::string> paths;
  } search{part_of_name, {}};
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* data) {
        auto& [text, paths] = *static_cast<Search*>(data);
        if (symbol_names(*library).find(text) != text.npos) paths.emplace_back(library->dlpi_name);
        return 0;
      },
      &search);
  return search.paths;
}

unsigned long long libraries_ever_loaded() {
  unsigned long long count = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* data) {
        *static_cast<unsigned long long*>(data) = library->dlpi_adds;
        return 1;
      },
      &count);
  return count;
}

}  // namespace

void bind_libraries(nanobind::module_& module) {
  // Another thread may be waiting for the GIL while it has the loader's lock.
  const nanobind::call_guard<nanobind::gil_scoped_release> without_gil;
  module.def("libraries_with_symbol", libraries_with_symbol, without_gil);
  module.def("libraries_ever_loaded", libraries_ever_loaded, without_gil);
}

}  // namespace memstow
