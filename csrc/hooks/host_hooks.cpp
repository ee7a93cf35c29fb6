#include "hooks/host_hooks.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "device/host_device.h"

namespace memstow {
namespace {

DeviceAllocator* hooked_allocator = nullptr;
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
  return or_null([&] { return hooked_allocator->allocate(kind, request, source); });
}

void* torch_allocate(std::size_t bytes) {
  const Kind kind = torch_kind.load(std::memory_order_relaxed);
  void* const block = hooked_allocator->try_allocate(kind, bytes);
  return block ? block : allocate_slowly(kind, bytes, Source::kTorch);
}

bool torch_deallocate(void* block) {
  return hooked_allocator->try_deallocate(block) || hooked_allocator->deallocate(block);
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
    void* const ours = hooked_allocator->reallocate(numpy_kind, block, request);
    return ours ? ours : std::realloc(block, request.bytes);
  });
}

[[gnu::noinline]] void free_slowly(void* block) {
  if (!hooked_allocator->deallocate(block)) std::free(block);
}

void numpy_free(void*, void* block, std::size_t) {
  if (!hooked_allocator->try_deallocate(block)) free_slowly(block);
}

}  // namespace

DeviceAllocator& host_allocator() {
  static DeviceAllocator& allocator = *(hooked_allocator = new DeviceAllocator(*new HostDevice));
  return allocator;
}

void route(Source framework, Kind kind) {
  (framework == Source::kTorch ? torch_kind : numpy_kind) = kind;
}

const MemstowHookApi& torch_hook_api() {
  host_allocator();
  static const MemstowHookApi api{torch_allocate, torch_deallocate, last_error};
  return api;
}

NumpyHandler& numpy_handler() {
  host_allocator();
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
