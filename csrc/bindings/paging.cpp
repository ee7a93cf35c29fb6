#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "hooks/host_hooks.h"

namespace nb = nanobind;

namespace memstow {
namespace {

using offload::DiskError;
using offload::Pager;

void start_paging(std::optional<std::size_t> limit_bytes, bool is_soft,
                  const std::vector<nb::bytes>& folders, std::size_t sharers) {
  Pager::Settings settings{limit_bytes.value_or(kUnlimited), is_soft, {}, sharers};
  for (const nb::bytes& folder : folders) settings.folders.emplace_back(folder.c_str());
  host_pager().start(std::move(settings));
}

std::size_t offloaded_bytes_in(const std::vector<std::pair<std::uintptr_t, std::size_t>>& spans) {
  std::size_t total = 0;
  for (const auto& [address, bytes] : spans) {
    total += host_pager().offloaded_bytes(reinterpret_cast<void*>(address), bytes);
  }
  return total;
}

}  // namespace

void bind_paging(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  module.def("pager_api_address", [] { return reinterpret_cast<std::uintptr_t>(&pager_api()); });
  module.def("start_paging", start_paging, nb::arg("limit_bytes").none(), nb::arg("is_soft"),
             nb::arg("folders"), nb::arg("sharers"));
  module.def("stop_paging", [](bool brings_back) { host_pager().stop(brings_back); }, without_gil);
  module.def(
      "make_room", [](std::size_t bytes) { return host_pager().make_room(bytes); }, without_gil);
  module.def("pager_knows", [](std::uintptr_t block) {
    return host_pager().knows(reinterpret_cast<void*>(block));
  });
  module.def("offloaded_bytes_in", offloaded_bytes_in);
  module.def("paging_figures", [] { return host_pager().figures(); });
  module.def("take_disk_error", [] { return host_pager().take_error(); });
  nb::class_<Pager::Figures>(module, "PagingFigures")
      .def_ro("limit_bytes", &Pager::Figures::limit_bytes)
      .def_ro("offloaded_bytes", &Pager::Figures::offloaded_bytes)
      .def_ro("peak_offloaded_bytes", &Pager::Figures::peak_offloaded_bytes)
      .def_ro("peak_total_bytes", &Pager::Figures::peak_total_bytes)
      .def_ro("bytes_read", &Pager::Figures::bytes_read)
      .def_ro("bytes_written", &Pager::Figures::bytes_written)
      .def_ro("seconds", &Pager::Figures::seconds);
  nb::class_<DiskError>(module, "DiskError")
      .def_prop_ro("kind", [](const DiskError& error) { return int{error.kind}; })
      .def_ro("number", &DiskError::number)
      .def_prop_ro("folder",
                   [](const DiskError& error) { return nb::bytes(error.folder.c_str()); });
}

}  // namespace memstow
