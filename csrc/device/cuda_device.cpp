#include "device/cuda_device.h"

#include <cstdio>
#include <utility>

#include "device/cuda_scope.h"

namespace memstow {
namespace {

constexpr std::size_t kMostSpareEvents = 1024;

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
  int count = 0, device = 0, supports_mapping = 0;
  check(driver_.device_count(&count));
  if (index < 0 || index >= count) {
    throw DeviceFailure("there is no " + name + "; this process sees " + std::to_string(count) +
                        (count == 1 ? " GPU" : " GPUs"));
  }
  check(driver_.device(&device, index));
  check(driver_.total_memory(&capacity_bytes_, device));
  check(driver_.attribute(&supports_mapping, cuda::kVirtualMemoryAttribute, device));
  if (supports_mapping) {
    const cuda::AllocationProperties properties{.location = {.id = index}};
    std::size_t granularity = 0;
    check(driver_.granularity(&granularity, &properties, 0));
    has_virtual_memory_ = granularity > 0 && kPageBytes % granularity == 0;
  }
  access_.push_back({.location = {.id = index}});
  spare_events_.reserve(kMostSpareEvents);
  // For good: releasing the last hold would destroy the memory of everyone who shares it.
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
  const Scope scope(*this);
  cuda::Address address = 0;
  if (!scope || !succeeded(driver_.allocate(&address, bytes))) return nullptr;
  if (address % alignment == 0) return reinterpret_cast<void*>(address);
  insist([&] { return driver_.free(address); });
  if (!succeeded(driver_.allocate(&address, bytes + alignment))) return nullptr;
  void* const block = reinterpret_cast<void*>(round_up(address, alignment));
  try {
    const std::lock_guard lock(mutex_);
    padded_.emplace(block, address);
    return block;
  } catch (const std::bad_alloc&) {
    insist([&] { return driver_.free(address); });
    return nullptr;
  }
}

void CudaDevice::deallocate(void* block, std::size_t) noexcept {
  const Scope scope(*this);
  if (!scope || !settle()) return;
  auto address = reinterpret_cast<cuda::Address>(block);
  {
    const std::lock_guard lock(mutex_);
    if (const auto entry = padded_.extract(block)) address = entry.mapped();
  }
  insist([&] { return driver_.free(address); });
}

MemoryInfo CudaDevice::memory_info() const {
  const Scope scope(*this);
  MemoryInfo info{};
  const auto read = [&] { return driver_.memory_info(&info.free_bytes, &info.total_bytes); };
  return scope && insist(read) ? info : MemoryInfo{};
}

// Unsure counts as yes.
bool CudaDevice::is_capturing(Stream stream) const noexcept {
  int status = 0;
  if (stream == kDefaultStream) return false;
  return !insist([&] { return driver_.capture_status(handle_of(stream), &status); }) || status != 0;
}

void CudaDevice::require_usable(Stream stream) {
  cuda::started_driver();
  if (stream == kDefaultStream) return;
  const Scope scope(*this);
  last_failure = cuda::kSuccess;
  if (scope && !is_capturing(stream)) return;
  if (last_failure != cuda::kSuccess) {
    throw DeviceFailure("cannot use that CUDA stream: " + driver_.describe(last_failure));
  }
  throw DeviceFailure(
      "cannot allocate while a CUDA graph is captured, since its replays would write to memory "
      "that has other owners by then. Allocate before the capture, or leave CUDA graphs off");
}

Streams::Event CudaDevice::record(Stream stream) noexcept {
  const Scope scope(*this);
  // An event recorded during a capture would become part of the graph.
  if (!scope || is_capturing(stream)) return nullptr;
  Event event = nullptr;
  {
    const std::lock_guard lock(mutex_);
    if (!spare_events_.empty()) event = spare_events_.back(), spare_events_.pop_back();
  }
  if (!event && !succeeded(driver_.create_event(&event, cuda::kEventWithoutTiming))) return nullptr;
  if (succeeded(driver_.record_event(event, handle_of(stream)))) return event;
  recycle(event);
  return nullptr;
}

void CudaDevice::recycle(Event event) noexcept {
  if (cuda::is_forked()) return;
  {
    const std::lock_guard lock(mutex_);
    if (spare_events_.size() < kMostSpareEvents) return spare_events_.push_back(event);
  }
  if (const Scope scope(*this); scope) insist([&] { return driver_.destroy_event(event); });
}

bool CudaDevice::has_passed(Event event) noexcept {
  const Scope scope(*this);
  return scope && driver_.query_event(event) == cuda::kSuccess;
}

bool CudaDevice::wait(Stream stream, Event event) noexcept {
  const Scope scope(*this);
  return scope && succeeded(driver_.wait_for_event(handle_of(stream), event, 0));
}

bool CudaDevice::settle() noexcept {
  const std::uint64_t frees = frees_;
  std::uint64_t settled = settled_frees_;
  if (settled >= frees) return true;
  const Scope scope(*this);
  if (!scope || !insist([&] { return driver_.synchronize(); })) return false;
  while (settled < frees && !settled_frees_.compare_exchange_weak(settled, frees)) continue;
  return true;
}

}  // namespace memstow
