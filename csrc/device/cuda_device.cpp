#include "device/cuda_device.h"

#include <cstdio>
#include <utility>

#include "device/cuda_context_guard.h"
#include "device/host_memory.h"

namespace memstow {
namespace {

constexpr std::size_t kMaxSpareEvents = 1024;

thread_local cuda::Result last_failure = cuda::kSuccess;
thread_local char refusal_text[200];

void* handle_of(Stream stream) { return reinterpret_cast<void*>(stream); }

}  // namespace

CudaDevice::CudaDevice(int index) : driver_(cuda::started_driver()), index_(index) {
  const std::string name = "cuda:" + std::to_string(index);
  const auto check = [&](cuda::Result result) {
    if (result == cuda::kSuccess) return;
    throw DeviceFailure("cannot open " + name + ": " + driver_.describe(result));
  };
  int count = 0, device = 0, supports_mapping = 0, is_integrated = 0, supports_rdma = 0;
  check(driver_.device_count(&count));
  if (index < 0 || index >= count) {
    throw DeviceFailure("there is no " + name + "; this process sees " + std::to_string(count) +
                        (count == 1 ? " GPU" : " GPUs"));
  }
  check(driver_.device(&device, index));
  check(driver_.total_memory(&capacity_bytes_, device));
  check(driver_.attribute(&supports_mapping, cuda::kVirtualMemoryAttribute, device));
  check(driver_.attribute(&is_integrated, cuda::kIntegratedAttribute, device));
  is_integrated_ = is_integrated != 0;
  // Drivers before CUDA 11.3 do not know this attribute.
  wants_rdma_ = driver_.attribute(&supports_rdma, cuda::kRdmaAttribute, device) == cuda::kSuccess &&
                supports_rdma;
  if (supports_mapping) {
    const cuda::AllocationProperties properties{.location = {.id = index}};
    std::size_t granularity = 0;
    check(driver_.granularity(&granularity, &properties, 0));
    has_virtual_memory_ = granularity > 0 && kPageBytes % granularity == 0;
  }
  access_.push_back({.location = {.id = index}});
  peers_.reserve(kMaxGpus);
  spare_events_.reserve(kMaxSpareEvents);
  // The context is never released: dropping its last reference would destroy the memory of every
  // library that shares it.
  check(driver_.retain_context(&context_, device));
}

int CudaDevice::current_index() {
  int device = 0;
  return cuda::started_driver().current_device(&device) == cuda::kSuccess ? device : 0;
}

bool CudaDevice::succeeded(cuda::Result result) const noexcept {
  if (result != cuda::kSuccess) last_failure = result;
  return result == cuda::kSuccess;
}

const char* CudaDevice::explain_refusal() const {
  const cuda::Result failure = std::exchange(last_failure, cuda::kSuccess);
  if (failure == cuda::kSuccess && !has_virtual_memory_) {
    return "This GPU cannot map 2 MiB pages, as the heap must. Use the allocator \"pooled\".";
  }
  if (failure == cuda::kSuccess || failure == cuda::kOutOfMemory) {
    std::snprintf(refusal_text, sizeof refusal_text,
                  "GPU %d has %zu MiB free of %zu. Use a smaller batch.", index_,
                  memory_info().free_bytes / MiB, capacity_bytes_ / MiB);
  } else {
    std::snprintf(refusal_text, sizeof refusal_text, "The driver failed on GPU %d: %s.", index_,
                  driver_.describe(failure).c_str());
  }
  return refusal_text;
}

void* CudaDevice::allocate(std::size_t bytes, std::size_t alignment, bool) noexcept {
  const ContextGuard guard(*this);
  cuda::Address address = 0;
  if (!guard || !succeeded(driver_.allocate(&address, bytes))) return nullptr;
  if (address % alignment == 0) return reinterpret_cast<void*>(address);
  retry_once([&] { return driver_.free(address); });
  if (!succeeded(driver_.allocate(&address, bytes + alignment))) return nullptr;
  void* const block = reinterpret_cast<void*>(round_up(address, alignment));
  try {
    const std::lock_guard lock(mutex_);
    padded_.emplace(block, address);
    return block;
  } catch (const std::bad_alloc&) {
    retry_once([&] { return driver_.free(address); });
    return nullptr;
  }
}

void CudaDevice::deallocate(void* block, std::size_t) noexcept {
  if (cuda::is_forked()) return;
  const ContextGuard guard(*this);
  const bool is_idle = guard && synchronize_if_needed();
  const std::lock_guard lock(mutex_);
  const auto entry = padded_.extract(block);
  const cuda::Address address = entry ? entry.mapped() : reinterpret_cast<cuda::Address>(block);
  if (is_idle && retry_once([&] { return driver_.free(address); })) return;
  try {
    deferred_frees_.emplace_back(address, frees_);
  } catch (const std::bad_alloc&) {
    // Leak the block, since the GPU may still be using it.
  }
}

// Frees the blocks whose free was deferred, and that the GPU is now known to have finished with.
void CudaDevice::free_deferred() noexcept {
  const std::lock_guard lock(mutex_);
  std::erase_if(deferred_frees_, [&](const auto& block) {
    return block.second <= synchronized_frees_ && succeeded(driver_.free(block.first));
  });
}

MemoryInfo CudaDevice::memory_info() const {
  const ContextGuard guard(*this);
  MemoryInfo info{};
  const auto read = [&] { return driver_.memory_info(&info.free_bytes, &info.total_bytes); };
  if (!guard || !retry_once(read)) return {};
  if (!is_integrated_) return info;
  try {
    // The driver counts the page cache as used, though the kernel gives it up on demand.
    const std::size_t available = std::min(HostMemory().read().free_bytes, info.total_bytes);
    info.free_bytes = std::max(info.free_bytes, available);
  } catch (const std::bad_alloc&) {
    // The driver's figure will do.
  }
  return info;
}

// Whether a CUDA graph is being captured on the stream. Also true if the driver cannot say.
bool CudaDevice::is_capturing(Stream stream) const noexcept {
  int status = 0;
  if (stream == kDefaultStream) return false;
  return !retry_once([&] { return driver_.capture_status(handle_of(stream), &status); }) ||
         status != 0;
}

void CudaDevice::require_usable(Stream stream) {
  cuda::started_driver();
  if (stream == kDefaultStream) return;
  const ContextGuard guard(*this);
  last_failure = cuda::kSuccess;
  if (guard && !is_capturing(stream)) return;
  if (last_failure != cuda::kSuccess) {
    throw DeviceFailure("cannot use that CUDA stream: " + driver_.describe(last_failure));
  }
  throw DeviceFailure(
      "cannot allocate while a CUDA graph is captured, since its replays would write to memory "
      "that has other owners by then. Allocate before the capture, or leave CUDA graphs off");
}

void CudaDevice::add_peer(CudaDevice& other) noexcept {
  const std::lock_guard lock(mutex_);
  peers_.push_back(&other);
}

// The device that a stream belongs to, or null on failure. A default stream's handle names no
// device, so it counts as this one's.
CudaDevice* CudaDevice::owner_of(Stream stream) noexcept {
  const ContextGuard guard(*this);
  if (!guard) return nullptr;
  const std::lock_guard lock(mutex_);
  cuda::Context context = context_;
  const auto read = [&] { return driver_.stream_context(handle_of(stream), &context); };
  if (stream > kPerThreadStream && !peers_.empty() && !retry_once(read)) return nullptr;
  const auto other = std::ranges::find(peers_, context, &CudaDevice::context_);
  return other == peers_.end() ? this : *other;
}

Streams::Event CudaDevice::record(Stream stream) noexcept {
  CudaDevice* const owner = owner_of(stream);
  if (owner != this) return owner ? owner->record(stream) : nullptr;
  const ContextGuard guard(*this);
  // An event recorded during a capture would become part of the graph.
  if (!guard || is_capturing(stream)) return nullptr;
  OwnedEvent* event = nullptr;
  {
    const std::lock_guard lock(mutex_);
    if (!spare_events_.empty()) event = spare_events_.back(), spare_events_.pop_back();
  }
  if (!event) {
    event = new (std::nothrow) OwnedEvent{this, nullptr};
    if (!event || !retry_once([&] {
          return driver_.create_event(&event->handle, cuda::kEventWithoutTiming);
        })) {
      delete event;
      return nullptr;
    }
  }
  if (retry_once([&] { return driver_.record_event(event->handle, handle_of(stream)); }))
    return event;
  recycle(event);
  return nullptr;
}

void CudaDevice::recycle(Event handle) noexcept {
  auto* const event = static_cast<OwnedEvent*>(handle);
  if (cuda::is_forked()) return;
  if (event->owner != this) return event->owner->recycle(event);
  {
    const std::lock_guard lock(mutex_);
    if (spare_events_.size() < kMaxSpareEvents) return spare_events_.push_back(event);
  }
  if (const ContextGuard guard(*this); guard)
    retry_once([&] { return driver_.destroy_event(event->handle); });
  delete event;
}

bool CudaDevice::is_own(Event event) const noexcept {
  return static_cast<OwnedEvent*>(event)->owner == this;
}

bool CudaDevice::is_complete(Event handle) noexcept {
  const auto* const event = static_cast<OwnedEvent*>(handle);
  const ContextGuard guard(*event->owner);
  return guard && driver_.query_event(event->handle) == cuda::kSuccess;
}

bool CudaDevice::wait(Stream stream, Event event) noexcept {
  const ContextGuard guard(*this);
  void* const handle = static_cast<OwnedEvent*>(event)->handle;
  return guard && retry_once([&] { return driver_.wait_for_event(handle_of(stream), handle, 0); });
}

bool CudaDevice::synchronize_if_needed() noexcept {
  const std::uint64_t frees = frees_;
  std::uint64_t synchronized = synchronized_frees_;
  if (synchronized >= frees) return true;
  const ContextGuard guard(*this);
  if (!guard || !retry_once([&] { return driver_.synchronize(); })) return false;
  while (synchronized < frees && !synchronized_frees_.compare_exchange_weak(synchronized, frees))
    continue;
  free_deferred();
  return true;
}

}  // namespace memstow
