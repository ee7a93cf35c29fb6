// The functions that PyTorch's CUDAPluggableAllocator calls, forwarded to memstow. They must throw
// PyTorch's own errors, so this file ships as source too. It needs none of CUDA's headers.

#include <c10/util/Exception.h>

#include <functional>
#include <string>
#include <utility>

#include "hook_api.h"

struct CUstream_st;

namespace {

MemstowCudaHookApi cuda_core;

void throw_unless_done(MemstowOutcome outcome) {
  // Batch-size finders, such as accelerate's and Lightning's, look for PyTorch's own words.
  if (outcome == kMemstowOutOfMemory)
    C10_THROW_ERROR(OutOfMemoryError, std::string(cuda_core.last_error()) + " CUDA out of memory.");
  if (outcome != kMemstowDone) C10_THROW_ERROR(Error, cuda_core.last_error());
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void memstow_cuda_connect(const MemstowCudaHookApi* api) { cuda_core = *api; }

// A failure must throw, because PyTorch would use null as the tensor's address.
void* memstow_cuda_alloc(size_t bytes, int device, CUstream_st* stream) {
  void* block = nullptr;
  if (bytes > 0) throw_unless_done(cuda_core.allocate(bytes, device, stream, &block));
  return block;
}

void memstow_cuda_free(void* block, size_t, int device, CUstream_st*) {
  if (block) cuda_core.deallocate(block, device);
}

void memstow_cuda_record_stream(void* block, CUstream_st* stream) {
  if (block) throw_unless_done(cuda_core.record_stream(block, stream));
}

void memstow_cuda_reset() { cuda_core.release(); }

// Refuses CUDA graphs. PyTorch calls this before a capture starts, so the stream stays usable.
void memstow_cuda_begin_pool(int, std::pair<unsigned long long, unsigned long long>,
                             std::function<bool(CUstream_st*)>) {
  C10_THROW_ERROR(Error,
                  "memstow's CUDA allocator cannot serve CUDA graphs or memory pools. Leave out "
                  "torch.cuda.graph and mode=\"reduce-overhead\", or memstow.install(\"cuda\")");
}
}
#pragma GCC visibility pop
