#include "hooks/host_hooks.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "device/host_device.h"

namespace memstow {
namespace {

DeviceAllocator* hooked_allocator = nullptr;
offload::Pager* pager = nullptr;
std::atomic<Kind> torch_kind = Kind::kHeap, numpy_kind = Kind::kHeap;
thread_local char error_message[512];

// Calls `allocate`, and turns an exception into null and an error message, since nothing may be
// thrown into a framework.
template <typename Allocate>
void* or_null(Allocate allocate) noexcept {
  try {
    return allocate();
  } catch (const std::exception& error) {
    std::snprintf(error_message, sizeof error_message, "%s", error.what());
    return nullptr;
  }
}

// Out of line, so that the usual case needs no stack frame.
[[gnu::noinline]] void* allocate_slowly(Kind kind, Request request, Source source) noexcept {
  return or_null([&] {
    if (request.bytes >= pager->kLeastBlockBytes) return pager->allocate(kind, request, source);
    return hooked_allocator->allocate(kind, request, source);
  });
}

[[gnu::noinline]] bool deallocate_slowly(void* block) {
  if (!hooked_allocator->heap().is_small(block)) pager->forget(block);
  return hooked_allocator->deallocate(block);
}

void* torch_allocate(std::size_t bytes) {
  const Kind kind = torch_kind.load(std::memory_order_relaxed);
  void* const block = hooked_allocator->try_allocate(kind, bytes);
  return block ? block : allocate_slowly(kind, bytes, Source::kTorch);
}

bool torch_deallocate(void* block) {
  return hooked_allocator->try_deallocate(block) || deallocate_slowly(block);
}

const char* last_error() { return error_message; }

// The request for a NumPy array. It asks for at least one byte, since NumPy takes null for failure.
Request array_request(std::size_t bytes, bool zeroed) {
  const std::size_t alignment = bytes <= kMaxTinyBytes ? kTinyAlignment : kMinAlignment;
  return {std::max<std::size_t>(bytes, 1), alignment, Use::kDense, zeroed};
}

// A program may hold millions of scalar arrays, which would each waste most of 64 bytes.
void* try_allocate_array(Kind kind, std::size_t bytes) {
  if (bytes - 1 < kMaxTinyBytes) return hooked_allocator->try_allocate_tiny(kind, bytes);
  return hooked_allocator->try_allocate(kind, bytes);
}

void* numpy_malloc(void*, std::size_t bytes) {
  const Kind kind = numpy_kind.load(std::memory_order_relaxed);
  void* const block = try_allocate_array(kind, bytes);
  return block ? block : allocate_slowly(kind, array_request(bytes, false), Source::kNumpy);
}

void* numpy_calloc(void*, std::size_t count, std::size_t item_bytes) {
  std::size_t bytes = 0;
  if (__builtin_mul_overflow(count, item_bytes, &bytes)) return nullptr;
  const Kind kind = numpy_kind.load(std::memory_order_relaxed);
  void* const block = try_allocate_array(kind, bytes);
  if (block) return std::memset(block, 0, bytes);
  return allocate_slowly(kind, array_request(bytes, true), Source::kNumpy);
}

// Old extensions may replace an array's data by a block from malloc. So realloc and free pass a
// pointer that is not memstow's on to the C library.
void* numpy_realloc(void* context, void* block, std::size_t bytes) {
  if (!block) return numpy_malloc(context, bytes);
  return or_null([&] {
    const Request request = array_request(bytes, false);
    void* const ours = pager->reallocate(numpy_kind, block, request, Source::kNumpy);
    return ours ? ours : std::realloc(block, request.bytes);
  });
}

[[gnu::noinline]] void free_slowly(void* block) {
  if (!deallocate_slowly(block)) std::free(block);
}

void numpy_free(void*, void* block, std::size_t) {
  if (!hooked_allocator->try_deallocate(block)) free_slowly(block);
}

}  // namespace

DeviceAllocator& host_allocator() {
  static DeviceAllocator& allocator = *(hooked_allocator = new DeviceAllocator(*new HostDevice));
  return allocator;
}

offload::Pager& host_pager() {
  static offload::Pager& made = *(pager = new offload::Pager(host_allocator()));
  return made;
}

const MemstowPagerApi& pager_api() {
  host_pager();
  // Without memory for its own records, the pager only stops helping.
  static constexpr auto or_default = [](auto call) noexcept -> decltype(call()) {
    try {
      return call();
    } catch (const std::exception&) {
      return {};
    }
  };
  using Span = const MemstowSpan*;
  static const MemstowPagerApi api{
      offload::Pager::kLeastBlockBytes,
      [] { return pager->offer(); },
      [](std::size_t bytes) { return or_default([&] { return pager->make_room(bytes); }); },
      [](Span spans, std::size_t count) {
        return or_default([&] { return pager->begin_op({spans, count}); });
      },
      [](Span spans, std::size_t count) {
        return !or_default([&] { return !pager->fetch({spans, count}); });
      },
      [] { pager->end_op(); },
      [](const void* data, std::size_t bytes) {
        return or_default([&] { return pager->offloaded_bytes(data, bytes); });
      },
      [](void* block, std::size_t bytes, bool is_mapped) {
        return or_default([&] { return pager->adopt(block, bytes, is_mapped); });
      },
      [](void* block) { pager->forget(block); }};
  return api;
}

void route(Source framework, Kind kind) {
  (framework == Source::kTorch ? torch_kind : numpy_kind) = kind;
}

const MemstowHookApi& torch_hook_api() {
  host_pager();
  static const MemstowHookApi api{torch_allocate, torch_deallocate, last_error};
  return api;
}

NumpyHandler& numpy_handler() {
  host_pager();
  static NumpyHandler handler{"memstow",     1,         nullptr, numpy_malloc, numpy_calloc,
                              numpy_realloc, numpy_free};
  return handler;
}

std::string take_last_error() {
  const std::string message = error_message;
  error_message[0] = '\0';
  return message;
}

}  // namespace memstow
