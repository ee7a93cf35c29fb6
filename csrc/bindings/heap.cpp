#include <malloc.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "bindings/bindings.h"
#include "hooks/process_heap.h"

namespace nb = nanobind;

namespace memstow {
namespace {

void configure(std::optional<std::size_t> limit_bytes, bool heed_headroom, bool huge_pages,
               std::optional<double> idle_seconds) {
  HeapSettings settings{{limit_bytes.value_or(kUnlimited), heed_headroom, huge_pages}, {}};
  if (idle_seconds) {
    settings.idle_time =
        std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(*idle_seconds));
  }
  host_heap().configure(settings);
}

std::map<std::string, std::uint64_t> stats() {
  const AllocatorStats now = host_heap().stats();
  return {{"live_bytes", now.live_bytes},         {"peak_live_bytes", now.peak_live_bytes},
          {"reserved_bytes", now.reserved_bytes}, {"peak_reserved_bytes", now.peak_reserved_bytes},
          {"allocations", now.allocations},       {"device_calls", now.device_calls},
          {"page_moves", now.page_moves}};
}

std::size_t release() {
  const std::size_t released = host_heap().release();
#ifdef __GLIBC__
  malloc_trim(0);
#endif
  return released;
}

std::pair<std::size_t, std::size_t> memory_info() {
  const MemoryInfo info = host_device().memory_info();
  return {info.free_bytes, info.total_bytes};
}

// OpenMP's workers are unknown to Python. Asking needs no GIL.
bool is_python_thread() { return PyGILState_GetThisThreadState() != nullptr; }

}  // namespace

// These keep the GIL. The heap never waits for it, and holding it means that no Python thread forks
// while the heap is being made.
void bind_heap(nb::module_& module) {
  module.def("configure", configure, nb::arg("limit_bytes").none(), nb::arg("heed_headroom"),
             nb::arg("huge_pages"), nb::arg("idle_seconds").none());
  module.def("stats", stats);
  module.def("reset_peak", [] { host_heap().reset_peak(); });
  module.def("release", release);
  module.def("memory_info", memory_info);
  module.def("start_meter", [] { host_meter().start(is_python_thread); });
  module.def("stop_meter", [] { return host_meter().stop(); });
  module.def("hook_api_address", [] { return reinterpret_cast<std::uintptr_t>(&host_hook_api()); });
}

}  // namespace memstow
