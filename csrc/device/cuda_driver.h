#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

// The part of CUDA's driver API that memstow uses. It is declared here so that building needs no
// CUDA toolkit. The tests compare it with NVIDIA's own header.
namespace memstow::cuda {

using Result = int;
using Address = unsigned long long;
using Handle = unsigned long long;
using Context = void*;

inline constexpr Result kSuccess = 0, kInvalidValue = 1, kOutOfMemory = 2;
inline constexpr int kIntegratedAttribute = 18, kVirtualMemoryAttribute = 102, kRdmaAttribute = 110;
inline constexpr int kMemoryTypeAttribute = 2;
inline constexpr unsigned kEventWithoutTiming = 2;

struct Location {
  int type = 1;  // a device
  int id;
};
struct AllocationProperties {
  int type = 1;  // pinned
  int handle_types = 0;
  Location location;
  void* metadata = nullptr;
  std::uint8_t compression = 0;
  std::uint8_t is_rdma_capable = 0;
  std::uint8_t rest[6] = {};
};
struct Access {
  Location location;
  int flags = 3;  // read and write
};

// Each function's field, its symbol and its parameters. Without "_v2", sizes have 32 bits.
#define MEMSTOW_CUDA_FUNCTIONS(X)                                                               \
  X(init, cuInit, unsigned)                                                                     \
  X(error_name, cuGetErrorName, Result, const char**)                                           \
  X(device_count, cuDeviceGetCount, int*)                                                       \
  X(device, cuDeviceGet, int*, int)                                                             \
  X(attribute, cuDeviceGetAttribute, int*, int, int)                                            \
  X(can_access_peer, cuDeviceCanAccessPeer, int*, int, int)                                     \
  X(total_memory, cuDeviceTotalMem_v2, std::size_t*, int)                                       \
  X(retain_context, cuDevicePrimaryCtxRetain, Context*, int)                                    \
  X(push_context, cuCtxPushCurrent_v2, Context)                                                 \
  X(pop_context, cuCtxPopCurrent_v2, Context*)                                                  \
  X(current_device, cuCtxGetDevice, int*)                                                       \
  X(synchronize, cuCtxSynchronize)                                                              \
  X(memory_info, cuMemGetInfo_v2, std::size_t*, std::size_t*)                                   \
  X(allocate, cuMemAlloc_v2, Address*, std::size_t)                                             \
  X(free, cuMemFree_v2, Address)                                                                \
  X(pointer_attribute, cuPointerGetAttribute, void*, int, Address)                              \
  X(granularity, cuMemGetAllocationGranularity, std::size_t*, const AllocationProperties*, int) \
  X(reserve, cuMemAddressReserve, Address*, std::size_t, std::size_t, Address, Handle)          \
  X(unreserve, cuMemAddressFree, Address, std::size_t)                                          \
  X(create, cuMemCreate, Handle*, std::size_t, const AllocationProperties*, Handle)             \
  X(release, cuMemRelease, Handle)                                                              \
  X(map, cuMemMap, Address, std::size_t, std::size_t, Handle, Handle)                           \
  X(unmap, cuMemUnmap, Address, std::size_t)                                                    \
  X(set_access, cuMemSetAccess, Address, std::size_t, const Access*, std::size_t)               \
  X(create_event, cuEventCreate, void**, unsigned)                                              \
  X(destroy_event, cuEventDestroy_v2, void*)                                                    \
  X(record_event, cuEventRecord, void*, void*)                                                  \
  X(query_event, cuEventQuery, void*)                                                           \
  X(wait_for_event, cuStreamWaitEvent, void*, void*, unsigned)                                  \
  X(stream_context, cuStreamGetCtx, void*, Context*)                                            \
  X(capture_status, cuStreamIsCapturing, void*, int*)

struct Driver {
#define MEMSTOW_DECLARE(field, symbol, ...) Result (*field)(__VA_ARGS__);
  MEMSTOW_CUDA_FUNCTIONS(MEMSTOW_DECLARE)
#undef MEMSTOW_DECLARE

  // An error's name and number, such as "CUDA_ERROR_NO_DEVICE (100)".
  std::string describe(Result result) const;
  // Whether a GPU may be writing to any of this main memory, as after cudaHostRegister().
  bool knows(const void* data, std::size_t bytes) const noexcept;
};

// load_driver() only opens the library, so the process may still fork. started_driver() also
// initialises CUDA. Both throw DeviceFailure.
void load_driver();
const Driver& started_driver();
// The same as load_driver(), but null on a machine without one.
const Driver* find_driver() noexcept;
// Whether this is a forked child of a process that initialised CUDA. The driver refuses every call
// there.
bool is_forked() noexcept;

}  // namespace memstow::cuda
