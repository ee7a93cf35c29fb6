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
auto stats(DeviceAllocator& allocator, std::optional<Kind> kind) {
  allocator.process_events();
  return by_name(kind ? allocator.of_kind(*kind).stats() : allocator.stats());
}

void reset_peak(DeviceAllocator& allocator, std::optional<Kind> kind) {
  kind ? allocator.of_kind(*kind).reset_peak() : allocator.reset_peak();
}

std::size_t release(DeviceAllocator& allocator, std::optional<Kind> kind) {
  const std::size_t released = kind ? allocator.release(*kind) : allocator.release();
#ifdef __GLIBC__
  if (allocator.device().is_host()) malloc_trim(0);
#endif
  return released;
}

Claim allocate_claim(DeviceAllocator& allocator, Kind kind, std::size_t bytes,
                     std::size_t alignment, Stream stream, Source source) {
  const Request request{bytes, std::max(alignment, kMinAlignment), Use::kDense};
  return {allocator.allocate_shared(kind, request, {source, stream}), bytes, &allocator, stream};
}

// One thread's scratch on one stream. Python keeps it in a thread-local.
struct Scratch {
  Scratch(DeviceAllocator& of, Stream on) : allocator(of), stream(on) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { allocator.workspaces().retire(this); }

  DeviceAllocator& allocator;
  Stream stream;
};

// One open check of a LeakWatch. The destructor closes it, so that a KeyboardInterrupt cannot leave
// the watch running.
struct LeakCheck {
  explicit LeakCheck(DeviceAllocator& allocator)
      : watch(&allocator.leak_watch()), moment(watch->open(origin_reader())) {}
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
                std::size_t capacity_bytes, std::size_t alignment, bool moving_waits) {
  const auto [stats, refused, gpu_cost] =
      replay.run(kind, settings, capacity_bytes, alignment, moving_waits);
  auto counters = by_name(stats);
  counters.insert({{"waits", gpu_cost.waits}, {"driver_calls", gpu_cost.driver_calls}});
  return std::pair(counters, refused);
}

}  // namespace

// Calls into a DeviceAllocator keep the GIL. That cannot deadlock, because an allocator never waits
// for the GIL, and it keeps Python threads from forking while an allocator is being made.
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
  nb::class_<DeviceAllocator>(module, "DeviceAllocator")
      .def("configure", &DeviceAllocator::configure)
      .def("stats", stats, "kind"_a.none())
      .def("reset_peak", reset_peak, "kind"_a.none())
      .def("take_usage",
           [](DeviceAllocator& self) {
             const LiveUsage usage = self.take_usage();
             return std::pair(usage.live_bytes, usage.peak_bytes);
           })
      .def("live_bytes_reader",
           [](DeviceAllocator& self) {
             const auto read = +[](void* allocator) {
               return static_cast<DeviceAllocator*>(allocator)->live_bytes();
             };
             return std::pair(reinterpret_cast<std::uintptr_t>(read),
                              reinterpret_cast<std::uintptr_t>(&self));
           })
      .def("size_of",
           [](DeviceAllocator& self, std::uintptr_t block) {
             return self.size_of(reinterpret_cast<void*>(block));
           })
      .def("release", release, "kind"_a.none())
      .def("memory_info",
           [](DeviceAllocator& allocator) {
             const MemoryInfo info = allocator.device().memory_info();
             return std::pair(info.free_bytes, info.total_bytes);
           })
      .def("allocate", allocate_claim);
  module.def("host_allocator", host_allocator, nb::rv_policy::reference);
  module.def("cuda_allocator", cuda_allocator, nb::rv_policy::reference);
  module.def("open_cuda_indices", open_cuda_indices);
  module.def("current_cuda_index", CudaDevice::current_index);
  module.def("load_cuda_driver", cuda::load_driver);
  module.def("set_cuda_defaults", set_cuda_defaults);
  // Like the host's allocator, it is never destroyed.
  module.def(
      "simulated_allocator",
      [](std::size_t bytes) { return new DeviceAllocator(*new SimulatedDevice(bytes)); },
      nb::rv_policy::reference);
  nb::class_<Scratch>(module, "Scratch")
      .def(nb::init<DeviceAllocator&, Stream>())
      .def("lend", [](Scratch& self, std::size_t bytes) {
        return Claim{self.allocator.workspaces().lend(&self, bytes, self.stream), bytes,
                     &self.allocator, self.stream};
      });
  nb::class_<LeakCheck>(module, "LeakCheck")
      .def(nb::init<DeviceAllocator&>())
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
