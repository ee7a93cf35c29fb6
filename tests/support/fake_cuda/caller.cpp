// Calls the hook as PyTorch's CUDAPluggableAllocator does, and says what it threw. With a CUDA
// build of PyTorch, the hook's functions are also handed to that very class.

#include <c10/util/Exception.h>

#include <cstdio>

#include "hooks/torch_cuda_hook.cpp"

#ifdef WITH_CUDA_HEADERS
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

void plug_in() {
  torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator allocator(memstow_cuda_alloc,
                                                                        memstow_cuda_free);
  allocator.set_record_stream_fn(memstow_cuda_record_stream);
  allocator.set_reset_fn(memstow_cuda_reset);
  allocator.set_begin_allocate_to_pool(memstow_cuda_begin_pool);
}
#endif

namespace {

thread_local char thrown[1024];

template <typename Call>
const char* what_it_throws(Call call) {
  try {
    call();
    return nullptr;
  } catch (const c10::Error& error) {
    const bool is_shortage = dynamic_cast<const c10::OutOfMemoryError*>(&error);
    std::snprintf(thrown, sizeof thrown, "%d%s", is_shortage, error.what_without_backtrace());
    return thrown;
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* call_alloc(void** block, size_t bytes, int device, CUstream_st* stream) {
  const std::function<void*(size_t, int, CUstream_st*)> alloc = memstow_cuda_alloc;
  return what_it_throws([&] { *block = alloc(bytes, device, stream); });
}

const char* call_begin_pool() {
  return what_it_throws(
      [] { memstow_cuda_begin_pool(0, {0, 1}, [](CUstream_st*) { return true; }); });
}
}
#pragma GCC visibility pop
