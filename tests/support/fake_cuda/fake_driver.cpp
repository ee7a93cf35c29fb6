// A strict fake of libcuda.so.1. It holds no data and runs no kernel: "work" is a read or a
// write of a mark, which stays pending on its stream until that is finished or synchronised. All
// that a real driver would refuse, or a real GPU get wrong, is noted as a violation.

#include <cuda.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "device/cuda_driver.h"

namespace {

constexpr std::size_t kGranularity = 2 << 20;
constexpr int kGpus = 3;  // the last has no virtual memory

struct Queue;
// A vector clock: for each stream, how much of its work is known to come earlier.
using Clock = std::map<Queue*, std::uint64_t>;

struct Work {
  CUdeviceptr first, end;
  bool writes;
  std::uint64_t number;
};
struct Queue {
  int gpu;
  Clock clock = {};
  std::vector<Work> pending = {};
  std::uint64_t finished = 0;
  bool is_capturing = false, is_destroyed = false;
};
struct Event {
  int gpu;
  Clock clock = {};
};
struct Gpu {
  std::size_t capacity = std::size_t{80} << 30, used = 0;
  bool is_retained = false;
  Queue legacy{0}, per_thread{0};
};
struct Physical {
  int gpu;
  std::size_t bytes;
  int holds = 1;
  bool is_released = false;
};
struct Region {
  CUdeviceptr end;
  int gpu;
  CUmemGenericAllocationHandle handle;  // 0 for cuMemAlloc's
  int users;                            // a bit for each GPU
};
struct Marked {
  CUdeviceptr end;
  int mark;
};

struct State {
  State() {
    for (int i = 0; i < kGpus; ++i) {
      gpus[i].legacy.gpu = gpus[i].per_thread.gpu = i;
      queues.insert({&gpus[i].legacy, &gpus[i].per_thread});
    }
  }

  std::recursive_mutex mutex;
  pid_t starter = 0;
  Gpu gpus[kGpus];
  std::set<Queue*> queues;
  std::set<Event*> events;
  std::map<CUmemGenericAllocationHandle, Physical> physical;
  std::map<CUdeviceptr, std::size_t> reservations;
  std::map<CUdeviceptr, Region> regions;
  std::map<CUdeviceptr, Marked> marks;
  CUdeviceptr next_address = CUdeviceptr{1} << 50;
  CUmemGenericAllocationHandle next_handle = 1;
  std::map<std::string, long> calls;
  long calls_until_failure = 0;
  CUresult injected = CUDA_SUCCESS;
  std::string violations, reported;
};
State& state = *new State;
// These have no destructor, since the driver is still called while a thread's other state ends.
thread_local int contexts[64], depth = 0;

CUresult violate(const std::string& what, CUresult result = CUDA_ERROR_INVALID_VALUE) {
  if (state.violations.size() < 2000) state.violations += what + "\n";
  return result;
}

enum Needs { kNothing, kStart, kContext };

CUresult enter(const char* name, Needs needs) {
  ++state.calls[name], ++state.calls[""];
  if (state.starter != 0 && state.starter != getpid()) {
    return violate(std::string(name) + " in a forked child", CUDA_ERROR_NOT_INITIALIZED);
  }
  if (needs != kNothing && state.starter == 0) {
    return violate(std::string(name) + " before cuInit", CUDA_ERROR_NOT_INITIALIZED);
  }
  if (needs == kContext && depth == 0) {
    return violate(std::string(name) + " with no context", CUDA_ERROR_INVALID_CONTEXT);
  }
  const bool fails = state.calls_until_failure > 0 && --state.calls_until_failure == 0;
  return fails ? state.injected : CUDA_SUCCESS;
}

#define ENTER(needs)                       \
  const std::lock_guard lock(state.mutex); \
  if (const CUresult early = enter(__func__, needs)) return early
#define REQUIRE(condition) \
  if (!(condition)) return violate(std::string(__func__) + " needs " #condition)

int current_gpu() { return contexts[depth - 1]; }

// Null unless it is a live stream of that GPU.
Queue* queue_of(CUstream stream, int gpu) {
  if (stream == nullptr || stream == CU_STREAM_LEGACY) return &state.gpus[gpu].legacy;
  if (stream == CU_STREAM_PER_THREAD) return &state.gpus[gpu].per_thread;
  Queue* const queue = reinterpret_cast<Queue*>(stream);
  return state.queues.contains(queue) && !queue->is_destroyed && queue->gpu == gpu ? queue
                                                                                   : nullptr;
}

void join(Clock& later, const Clock& earlier) {
  for (const auto& [queue, number] : earlier) later[queue] = std::max(later[queue], number);
}

// The legacy stream waits for the per-thread one. All that are made here are non-blocking.
const Clock& now_on(Queue& queue) {
  Gpu& gpu = state.gpus[queue.gpu];
  if (&queue == &gpu.legacy) join(queue.clock, gpu.per_thread.clock);
  return queue.clock;
}

void finish(const Clock& clock) {
  for (const auto& [queue, number] : clock) {
    queue->finished = std::max(queue->finished, number);
    std::erase_if(queue->pending, [&](const Work& work) { return work.number <= queue->finished; });
  }
}

void erase_marks(CUdeviceptr first, CUdeviceptr end) {
  for (const CUdeviceptr cut : {first, end}) {
    auto above = state.marks.lower_bound(cut);
    if (above == state.marks.begin() || (--above)->second.end <= cut) continue;
    state.marks[cut] = above->second;
    above->second.end = cut;
  }
  state.marks.erase(state.marks.lower_bound(first), state.marks.lower_bound(end));
}

void take_away(CUdeviceptr first, CUdeviceptr end) {
  for (const Queue* queue : state.queues) {
    for (const Work& work : queue->pending) {
      if (work.first < end && first < work.end) violate("memory was taken from pending work");
    }
  }
  erase_marks(first, end);
  state.regions.erase(first);
}

bool is_accessible(CUdeviceptr first, CUdeviceptr end, int gpu) {
  auto region = state.regions.upper_bound(first);
  if (region == state.regions.begin()) return false;
  for (--region; first < end; first = (region++)->second.end) {
    if (region == state.regions.end() || region->first > first || region->second.end <= first ||
        !(region->second.users >> gpu & 1)) {
      return false;
    }
  }
  return true;
}

bool take_capacity(int gpu, std::size_t bytes) {
  const bool fits = bytes <= state.gpus[gpu].capacity - state.gpus[gpu].used;
  state.gpus[gpu].used += fits ? bytes : 0;
  return fits;
}

void drop_hold(CUmemGenericAllocationHandle handle) {
  Physical& physical = state.physical.at(handle);
  if (--physical.holds > 0) return;
  state.gpus[physical.gpu].used -= physical.bytes;
  state.physical.erase(handle);
}

bool is_plain(const CUmemAllocationProp& properties) {
  return properties.type == CU_MEM_ALLOCATION_TYPE_PINNED &&
         properties.requestedHandleTypes == CU_MEM_HANDLE_TYPE_NONE &&
         properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE && properties.location.id >= 0 &&
         properties.location.id < kGpus - 1 && !properties.win32HandleMetaData;
}

// memstow declares the driver API itself. These checks compare its declarations with NVIDIA's.
namespace ours = memstow::cuda;

template <typename A, typename B>
constexpr bool is_passed_alike() {
  using ValueA = std::remove_pointer_t<A>;
  using ValueB = std::remove_pointer_t<B>;
  if constexpr (!std::is_pointer_v<A> || std::is_void_v<ValueA>) {
    return sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B>;
  } else {
    return std::is_pointer_v<B> && sizeof(ValueA) == sizeof(ValueB);
  }
}
template <typename... A, typename... B>
constexpr bool are_alike(ours::Result (*)(A...), CUresult (*)(B...)) {
  return (is_passed_alike<A, B>() && ...);
}
#define TEXT_OF(symbol) #symbol
#define COMPARE(field, symbol, ...)                                   \
  static_assert(are_alike(decltype(ours::Driver::field)(), &symbol)); \
  static_assert(std::string_view(#symbol) == TEXT_OF(symbol), "the header names a later version");
MEMSTOW_CUDA_FUNCTIONS(COMPARE)
static_assert(ours::kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY &&
              ours::kEventWithoutTiming == CU_EVENT_DISABLE_TIMING);

}  // namespace

extern "C" {

CUresult cuInit(unsigned flags) {
  ENTER(kNothing);
  REQUIRE(flags == 0);
  if (std::getenv("FAKE_DRIVER_WITHOUT_GPUS")) return CUDA_ERROR_NO_DEVICE;
  state.starter = getpid();
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_UNKNOWN";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  ENTER(kStart);
  *count = kGpus;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  ENTER(kStart);
  REQUIRE(index >= 0 && index < kGpus);
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  ENTER(kStart);
  if (attribute == CU_DEVICE_ATTRIBUTE_INTEGRATED) {
    *value = std::getenv("FAKE_DRIVER_INTEGRATED") != nullptr;
    return CUDA_SUCCESS;
  }
  REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED ||
          attribute == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
  *value = device < kGpus - 1;
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* is_able, CUdevice device, CUdevice peer) {
  ENTER(kStart);
  REQUIRE(device != peer);
  *is_able = device < kGpus - 1 && peer < kGpus - 1;
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice device) {
  ENTER(kStart);
  *bytes = state.gpus[device].capacity;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER(kStart);
  state.gpus[device].is_retained = true;
  *context = reinterpret_cast<CUcontext>(&state.gpus[device]);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ENTER(kStart);
  const auto index = reinterpret_cast<Gpu*>(context) - state.gpus;
  REQUIRE(index >= 0 && index < kGpus && state.gpus[index].is_retained && depth < 64);
  contexts[depth++] = static_cast<int>(index);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  ENTER(kContext);
  *context = reinterpret_cast<CUcontext>(&state.gpus[contexts[--depth]]);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  ENTER(kStart);
  if (depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  *device = current_gpu();
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  ENTER(kContext);
  for (Queue* queue : state.queues) {
    if (queue->gpu == current_gpu() && queue->is_capturing)
      return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  for (Queue* queue : state.queues) {
    if (queue->gpu == current_gpu()) finish(queue->clock);
  }
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  ENTER(kContext);
  *total = state.gpus[current_gpu()].capacity;
  *free = *total - state.gpus[current_gpu()].used;
  // An integrated GPU counts the page cache as used, and here all free memory is page cache.
  if (std::getenv("FAKE_DRIVER_INTEGRATED")) *free = 0;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  ENTER(kContext);
  REQUIRE(bytes > 0);
  if (!take_capacity(current_gpu(), bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = state.next_address;
  // No more alignment than the driver promises.
  state.next_address += (bytes + 255) / 256 * 256 + 256;
  state.regions[*address] = {*address + bytes, current_gpu(), 0, 1 << current_gpu()};
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  ENTER(kContext);
  const auto region = state.regions.find(address);
  REQUIRE(region != state.regions.end() && region->second.handle == 0 &&
          region->second.gpu == current_gpu());
  state.gpus[current_gpu()].used -= region->second.end - address;
  take_away(address, region->second.end);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(std::size_t* granularity,
                                       const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags option) {
  ENTER(kStart);
  REQUIRE(is_plain(*properties) && option == CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  *granularity = kGranularity;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t bytes, std::size_t alignment,
                             CUdeviceptr hint, unsigned long long flags) {
  ENTER(kContext);
  REQUIRE(bytes > 0 && bytes % kGranularity == 0 && alignment == kGranularity && !hint && !flags);
  *address = (state.next_address / alignment + 1) * alignment;
  state.next_address = *address + bytes;
  state.reservations[*address] = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t bytes) {
  ENTER(kContext);
  REQUIRE(state.reservations.contains(address) && state.reservations[address] == bytes);
  REQUIRE(state.regions.lower_bound(address) == state.regions.lower_bound(address + bytes));
  state.reservations.erase(address);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  ENTER(kContext);
  REQUIRE(bytes > 0 && bytes % kGranularity == 0 && is_plain(*properties) && !flags);
  if (properties->allocFlags.gpuDirectRDMACapable) {
    ++state.calls["cuMemCreate for RDMA"];
    if (std::getenv("FAKE_DRIVER_REFUSES_RDMA")) return CUDA_ERROR_INVALID_DEVICE;
  }
  if (!take_capacity(properties->location.id, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  state.physical[*handle = state.next_handle++] = {properties->location.id, bytes};
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  ENTER(kContext);
  REQUIRE(state.physical.contains(handle) &&
          !std::exchange(state.physical[handle].is_released, true));
  drop_hold(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, std::size_t bytes, std::size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  ENTER(kContext);
  REQUIRE(address % kGranularity == 0 && offset == 0 && !flags && state.physical.contains(handle));
  Physical& physical = state.physical[handle];
  REQUIRE(bytes == physical.bytes && !physical.is_released && physical.holds == 1);
  auto reservation = state.reservations.upper_bound(address);
  REQUIRE(reservation-- != state.reservations.begin() &&
          address + bytes <= reservation->first + reservation->second);
  REQUIRE(state.regions.lower_bound(address) == state.regions.lower_bound(address + bytes));
  ++physical.holds;
  state.regions[address] = {address + bytes, physical.gpu, handle, 0};
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, std::size_t bytes) {
  ENTER(kContext);
  const auto region = state.regions.find(address);
  REQUIRE(region != state.regions.end() && region->second.handle &&
          region->second.end == address + bytes);
  drop_hold(region->second.handle);
  take_away(address, address + bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, std::size_t bytes, const CUmemAccessDesc* access,
                        std::size_t count) {
  ENTER(kContext);
  for (const CUmemAccessDesc& each : std::span(access, count)) {
    REQUIRE(each.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE &&
            each.location.type == CU_MEM_LOCATION_TYPE_DEVICE && each.location.id < kGpus - 1);
    for (CUdeviceptr at = address; at != address + bytes; at = state.regions[at].end) {
      REQUIRE(state.regions.contains(at) && state.regions[at].handle);
      state.regions[at].users |= 1 << each.location.id;
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  ENTER(kContext);
  REQUIRE(flags == CU_EVENT_DISABLE_TIMING);
  *event = reinterpret_cast<CUevent>(*state.events.insert(new Event{current_gpu()}).first);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent handle) {
  ENTER(kContext);
  REQUIRE(state.events.erase(reinterpret_cast<Event*>(handle)));
  delete reinterpret_cast<Event*>(handle);
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent handle, CUstream stream) {
  ENTER(kContext);
  Event* const event = reinterpret_cast<Event*>(handle);
  Queue* const queue = queue_of(stream, current_gpu());
  REQUIRE(state.events.contains(event) && queue && event->gpu == queue->gpu &&
          !queue->is_capturing);
  event->clock = now_on(*queue);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent handle) {
  ENTER(kContext);
  REQUIRE(state.events.contains(reinterpret_cast<Event*>(handle)));
  for (const auto& [queue, number] : reinterpret_cast<Event*>(handle)->clock) {
    if (queue->finished < number) return CUDA_ERROR_NOT_READY;
  }
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent handle, unsigned flags) {
  ENTER(kContext);
  Queue* const queue = queue_of(stream, current_gpu());
  REQUIRE(state.events.contains(reinterpret_cast<Event*>(handle)) && queue && !flags);
  join(queue->clock, reinterpret_cast<Event*>(handle)->clock);
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  ENTER(kContext);
  Queue* const queue = reinterpret_cast<Queue*>(stream);
  REQUIRE(state.queues.contains(queue) && !queue->is_destroyed);
  *context = reinterpret_cast<CUcontext>(&state.gpus[queue->gpu]);
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  ENTER(kContext);
  const Queue* const queue = queue_of(stream, current_gpu());
  REQUIRE(queue);
  *status = queue->is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

// Only one range of main memory can be registered at a time.
static std::pair<CUdeviceptr, CUdeviceptr> registered;

CUresult cuMemHostRegister(void* data, std::size_t bytes, unsigned) {
  const std::lock_guard lock(state.mutex);
  registered = {reinterpret_cast<CUdeviceptr>(data), reinterpret_cast<CUdeviceptr>(data) + bytes};
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  const std::lock_guard lock(state.mutex);
  const bool is_registered = registered.first <= address && address < registered.second;
  if (attribute != CU_POINTER_ATTRIBUTE_MEMORY_TYPE || !is_registered)
    return CUDA_ERROR_INVALID_VALUE;
  *static_cast<unsigned*>(value) = CU_MEMORYTYPE_HOST;
  return CUDA_SUCCESS;
}

// The functions through which tests control and inspect the fake driver.

CUstream fake_driver_stream(int gpu) {
  const std::lock_guard lock(state.mutex);
  return reinterpret_cast<CUstream>(*state.queues.insert(new Queue{gpu}).first);
}

void fake_driver_set_stream(int gpu, CUstream stream, bool is_capturing, bool is_destroyed) {
  const std::lock_guard lock(state.mutex);
  Queue& queue = *queue_of(stream, gpu);
  queue.is_capturing = is_capturing, queue.is_destroyed = is_destroyed;
}

void fake_driver_launch(int gpu, CUstream stream, CUdeviceptr first, std::size_t bytes, int mark,
                        bool writes) {
  const std::lock_guard lock(state.mutex);
  Queue& queue = *queue_of(stream, gpu);
  const CUdeviceptr end = first + bytes;
  if (!is_accessible(first, end, gpu)) violate("work touched memory that it has no access to");
  now_on(queue);
  for (Queue* other : state.queues) {
    for (std::size_t i = 0; other != &queue && i < other->pending.size(); ++i) {
      const Work& work = other->pending[i];
      if (work.first < end && first < work.end && (writes || work.writes) &&
          queue.clock[other] < work.number) {
        violate("memory was reused while another stream's work on it was pending");
      }
    }
  }
  queue.pending.push_back({first, end, writes, ++queue.clock[&queue]});
  if (writes) {
    erase_marks(first, end);
    state.marks[first] = {end, mark};
  } else if (const auto found = state.marks.find(first);
             found == state.marks.end() || found->second.end != end || found->second.mark != mark) {
    violate("a block lost what was written to it");
  }
}

void fake_driver_order(int gpu, CUstream later, CUstream earlier) {
  const std::lock_guard lock(state.mutex);
  join(queue_of(later, gpu)->clock, now_on(*queue_of(earlier, gpu)));
}

void fake_driver_finish(int gpu, CUstream stream) {
  const std::lock_guard lock(state.mutex);
  finish(now_on(*queue_of(stream, gpu)));
}

std::size_t fake_driver_pending(int gpu, CUstream stream) {
  return queue_of(stream, gpu)->pending.size();
}

// Says how many calls were left until the failure before.
long fake_driver_fail(long call, int error) {
  state.injected = static_cast<CUresult>(error);
  return std::exchange(state.calls_until_failure, call);
}

long fake_driver_calls(const char* name) { return state.calls[name]; }
std::size_t fake_driver_used(int gpu) { return state.gpus[gpu].used; }
std::size_t fake_driver_events() { return state.events.size(); }
void fake_driver_set_capacity(int gpu, std::size_t bytes) { state.gpus[gpu].capacity = bytes; }
int fake_driver_context() { return depth == 0 ? -1 : current_gpu(); }
void fake_driver_set_context(int gpu) { depth = gpu >= 0, contexts[0] = gpu; }

const char* fake_driver_take_violations() {
  const std::lock_guard lock(state.mutex);
  return (state.reported = std::exchange(state.violations, "")).c_str();
}
}
