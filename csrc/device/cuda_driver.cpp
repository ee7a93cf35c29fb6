#include "device/cuda_driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>

#include "device/streams.h"

namespace memstow::cuda {
namespace {

// Above 0 during a fork, and permanently in the child. It is raised before the fork, because
// another library's child handler may call memstow before ours could run.
std::atomic<int> forks = 0;
pid_t starter = 0;

Driver open_library() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) throw DeviceFailure(std::string("found no NVIDIA driver (") + dlerror() + ")");
  const auto find = [&](const char* symbol) {
    void* const address = dlsym(library, symbol);
    if (!address)
      throw DeviceFailure(std::string("the NVIDIA driver is too old: it lacks ") + symbol);
    return address;
  };
  Driver driver{};
#define MEMSTOW_FIND(field, symbol, ...) \
  driver.field = reinterpret_cast<decltype(driver.field)>(find(#symbol));
  MEMSTOW_CUDA_FUNCTIONS(MEMSTOW_FIND)
#undef MEMSTOW_FIND
  return driver;
}

const Driver& loaded_driver() {
  static const Driver driver = open_library();
  return driver;
}

}  // namespace

std::string Driver::describe(Result result) const {
  const char* name = nullptr;
  if (is_forked() || error_name(result, &name) != kSuccess || !name) name = "error";
  return std::string(name) + " (" + std::to_string(result) + ")";
}

bool Driver::knows(const void* data, std::size_t bytes) const noexcept {
  const auto first = reinterpret_cast<Address>(data), step = Address(getpagesize());
  Result result = kInvalidValue;
  unsigned type = 0;
  // Any other error says that CUDA is not in use.
  for (Address at = first; at < first + bytes && result == kInvalidValue && !is_forked();
       at += step) {
    result = pointer_attribute(&type, kMemoryTypeAttribute, at);
  }
  return result == kSuccess;
}

void load_driver() { loaded_driver(); }

const Driver* find_driver() noexcept try {
  return &loaded_driver();
} catch (const std::exception&) {
  return nullptr;
}

const Driver& started_driver() {
  if (is_forked()) {
    throw DeviceFailure("CUDA cannot be used in a forked child; use the \"spawn\" start method");
  }
  static const Driver* const driver = [] {
    const Driver& loaded = loaded_driver();
    if (const Result result = loaded.init(0); result != kSuccess) {
      throw DeviceFailure("the NVIDIA driver found no usable GPU: " + loaded.describe(result));
    }
    starter = getpid();
    pthread_atfork([] { ++forks; }, [] { --forks; }, nullptr);
    return &loaded;
  }();
  return *driver;
}

bool is_forked() noexcept { return forks > 0 && getpid() != starter; }

}  // namespace memstow::cuda
