#include <malloc.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "bindings/python_origin.h"
#include "bindings/views.h"
#include "device/cuda_device.h"
#include "device/simulated_device.h"
#include "hooks/cuda_hooks.h"
#include "hooks/host_hooks.h"
#include "manager/replay.h"

namespace nb = nanobind;

namespace memstow {
namespace {

using Numbers = std::vector<std::int64_t>;
using Size = std::optional<std::size_t>;

void make_settings(PoolSettings* self, Size limit_bytes, bool heed_headroom, bool huge_pages,
                   std::optional<double> idle_seconds, std::size_t page_bytes,
                   std::size_t large_bytes, std::size_t cutoff_bytes, double reserve_share,
                   Size most_cached_bytes) {
  std::optional<Clock::duration> idle_time;
  if (idle_seconds) {
    idle_time =
        std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(*idle_seconds));
  }
  const MemoryPolicy memory{limit_bytes.value_or(kUnlimited), heed_headroom, huge_pages};
  new (self) PoolSettings{memory,       idle_time,     page_bytes,       large_bytes,
                          cutoff_bytes, reserve_share, most_cached_bytes};
}

std::map<std::string, std::uint64_t> by_name(const AllocatorStats& now) {
  return {{"live_bytes", now.live_bytes},         {"peak_live_bytes", now.peak_live_bytes},
          {"reserved_bytes", now.reserved_bytes}, {"peak_reserved_bytes", now.peak_reserved_bytes},
          {"allocations", now.allocations},       {"device_calls", now.device_calls},
          {"page_moves", now.page_moves}};
}

// These three cover all kinds if none is given.
auto stats(Depot& depot, std::optional<Kind> kind) {
  depot.collect();
  return by_name(kind ? depot.allocator(*kind).stats() : depot.stats());
}

void reset_peak(Depot& depot, std::optional<Kind> kind) {
  kind ? depot.allocator(*kind).reset_peak() : depot.reset_peak();
}

std::size_t release(Depot& depot, std::optional<Kind> kind) {
  const std::size_t released = kind ? depot.release(*kind) : depot.release();
#ifdef __GLIBC__
  if (depot.device().is_host()) malloc_trim(0);
#endif
  return released;
}

Claim allocate_claim(Depot& depot, Kind kind, std::size_t bytes, std::size_t alignment,
                     Stream stream, Source source) {
  return {depot.allocate_shared(kind, {bytes, alignment, Use::kDense}, {source, stream}), bytes,
          &depot, stream};
}

// One thread's scratch on one stream. Python keeps it in a thread-local.
struct Scratch {
  Scratch(Depot& of, Stream on) : depot(of), stream(on) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { depot.workspaces().retire(this); }

  Depot& depot;
  Stream stream;
};

// Closes itself, so that no KeyboardInterrupt can leave the watch running for good.
struct LeakCheck {
  explicit LeakCheck(Depot& depot)
      : watch(&depot.leak_watch()), moment(watch->open(origin_reader())) {}
  LeakCheck(const LeakCheck&) = delete;
  ~LeakCheck() { close(); }

  void close() {
    if (watch) std::exchange(watch, nullptr)->close();
  }
  auto survivors() const {
    std::vector<std::tuple<std::size_t, Source, std::string>> rows;
    if (!watch) return rows;
    for (const auto& [bytes, source, origin] : watch->survivors_since(moment)) {
      rows.emplace_back(bytes, source, origin);
    }
    return rows;
  }

  LeakWatch* watch;
  std::uint64_t moment;
};

auto run_replay(const Replay& replay, Kind kind, const PoolSettings& settings,
                std::size_t capacity_bytes, std::size_t alignment) {
  const auto [counters, refused] = replay.run(kind, settings, capacity_bytes, alignment);
  return std::pair(by_name(counters), refused);
}

}  // namespace

// A depot's calls keep the GIL. It never waits for the GIL itself, and holding it means that no
// Python thread forks while one is being made.
void bind_manager(nb::module_& module) {
  using namespace nb::literals;
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const OutOfMemory& error) {
      set_error("OutOfMemoryError", error.what());
    } catch (const DeviceFailure& error) {
      set_error("DeviceError", error.what());
    }
  });
  nb::enum_<Kind>(module, "Kind")
      .value("naive", Kind::kNaive)
      .value("pooled", Kind::kPooled)
      .value("rounded", Kind::kRounded)
      .value("heap", Kind::kHeap);
  nb::enum_<Source>(module, "Source")
      .value("torch", Source::kTorch)
      .value("numpy", Source::kNumpy)
      .value("cupy", Source::kCupy)
      .value("direct", Source::kDirect)
      .value("workspace", Source::kWorkspace);
  nb::class_<PoolSettings>(module, "Settings")
      .def("__init__", make_settings, "limit_bytes"_a.none(), "heed_headroom"_a, "huge_pages"_a,
           "idle_seconds"_a.none(), "page_bytes"_a, "large_bytes"_a, "cutoff_bytes"_a,
           "reserve_share"_a, "most_cached_bytes"_a.none());
  nb::class_<Depot>(module, "Depot")
      .def("configure", &Depot::configure)
      .def("stats", stats, "kind"_a.none())
      .def("reset_peak", reset_peak, "kind"_a.none())
      .def("release", release, "kind"_a.none())
      .def("memory_info",
           [](Depot& depot) {
             const MemoryInfo info = depot.device().memory_info();
             return std::pair(info.free_bytes, info.total_bytes);
           })
      .def("allocate", allocate_claim);
  module.def("host_depot", host_depot, nb::rv_policy::reference);
  module.def("cuda_depot", cuda_depot, nb::rv_policy::reference);
  module.def("open_cuda_indices", open_cuda_indices);
  module.def("current_cuda_index", CudaDevice::current_index);
  module.def("load_cuda_driver", cuda::load_driver);
  module.def("set_cuda_defaults", set_cuda_defaults);
  // Never destroyed, as the host's is not.
  module.def(
      "simulated_depot", [](std::size_t bytes) { return new Depot(*new SimulatedDevice(bytes)); },
      nb::rv_policy::reference);
  nb::class_<Scratch>(module, "Scratch")
      .def(nb::init<Depot&, Stream>())
      .def("lend", [](Scratch& self, std::size_t bytes) {
        return Claim{self.depot.workspaces().lend(&self, bytes, self.stream), bytes, &self.depot,
                     self.stream};
      });
  nb::class_<LeakCheck>(module, "LeakCheck")
      .def(nb::init<Depot&>())
      .def("survivors", &LeakCheck::survivors)
      .def("close", &LeakCheck::close);
  nb::class_<Replay>(module, "Replay")
      .def("__init__", [](Replay* self, const Numbers& sizes, const Numbers& lowers,
                          const Numbers& uppers) { new (self) Replay(sizes, lowers, uppers); })
      .def("peak_live_bytes", &Replay::peak_live_bytes)
      .def("abandon", &Replay::abandon)
      .def("run", run_replay, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace memstow
