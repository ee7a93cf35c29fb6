// Tells PyTorch of the devices, their streams and events, their generators and pinned memory.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>
#include <cstring>

#include "allocators.h"
#include "generator.h"
#include "timeline.h"

// From libtorch_python, whose header would bring in all of Python's.
PyObject* THPGenerator_Wrap(const at::Generator& generator);

namespace sim {
namespace {

thread_local c10::DeviceIndex device_of_thread = 0;
thread_local c10::StreamId streams_of_thread[kDeviceCount] = {};

c10::DeviceIndex index_of(c10::Device device) {
  TORCH_CHECK(device.index() < kDeviceCount, "there is no simulated device ", int{device.index()});
  return device.has_index() ? device.index() : device_of_thread;
}

c10::Stream stream_on(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {kType, index_of(device)}, id);
}

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
};

Event& as_event(void* event) { return *static_cast<Event*>(event); }

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  c10::Device getDevice() const override { return {kType, device_of_thread}; }
  void setDevice(c10::Device device) const override { device_of_thread = index_of(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(device_of_thread, index_of(device))};
  }

  c10::Stream getStream(c10::Device device) const override {
    return current_stream(index_of(device));
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<c10::StreamId> last = 0;
    return stream_on(device, ++last);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_on(stream.device(),
                     std::exchange(streams_of_thread[stream.device_index()], stream.id()));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    if (!*event) *event = new Event;
    as_event(*event) = {Timeline::get().record(stream), std::chrono::steady_clock::now()};
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) Timeline::get().wait(stream, as_event(event).clock);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    if (Timeline::get().speeds.flops) {
      return 1e-9 * (double(as_event(end).clock[kTime]) - double(as_event(start).clock[kTime]));
    }
    using Milliseconds = std::chrono::duration<double, std::milli>;
    return Milliseconds(as_event(end).time - as_event(start).time).count();
  }

  // Work that is asked about has just finished. That is no synchronization, since nothing stalls.
  bool queryEvent(void* event) const override {
    if (event) Timeline::get().wait_on_host(as_event(event).clock, /*is_counted=*/false);
    return true;
  }
  bool queryStream(const c10::Stream& stream) const override {
    Timeline::get().wait_on_host(Timeline::get().record(stream), /*is_counted=*/false);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (event) Timeline::get().wait_on_host(as_event(event).clock);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    Timeline::get().wait_on_host(Timeline::get().record(stream));
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    Timeline::get().wait_for_device(index_of({kType, device}));
  }
  void recordDataPtrOnStream(const c10::DataPtr& pointer,
                             const c10::Stream& stream) const override {
    c10::getDeviceAllocator(kType)->recordStream(pointer, stream);
  }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDeviceCount; }
  c10::DeviceIndex getCurrentDevice() const override { return device_of_thread; }
  void setCurrentDevice(c10::DeviceIndex device) const override { exchangeDevice(device); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return std::exchange(device_of_thread, index_of({kType, device}));
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return at::make_generator<Generator>(index_of({kType, device}));
  }

  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* address) const override {
    return Timeline::get().is_pinned(address);
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    const c10::DeviceGuard guard(storage.device());
    c10::DataPtr moved = device_allocator()->allocate(size);
    const Range kept{static_cast<char*>(storage.mutable_data()), std::min(size, storage.nbytes())};
    Timeline::get().launch(current_stream(device_of_thread), {{kept, false}}, "a resize");
    if (kept.size) std::memcpy(moved.get(), kept.begin, kept.size);
    storage.set_data_ptr_noswap(std::move(moved));
    storage.set_nbytes(size);
  }
};

}  // namespace

c10::DeviceIndex current_device() { return device_of_thread; }

c10::Stream current_stream(c10::DeviceIndex device) {
  return stream_on({kType, device}, streams_of_thread[device]);
}

extern "C" void sim_register_backend() {
  c10::impl::registerDeviceGuard(kType, new Guard);
  c10::SetAllocator(kType, device_allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

// Asks for a pointer outside any op, as a C++ extension does.
extern "C" void sim_take_pointer(c10::TensorImpl* tensor, void** pointer) {
  *pointer = tensor->mutable_data();
}

extern "C" PyObject* sim_default_generator(int device) {
  return THPGenerator_Wrap(default_generator(device));
}

}  // namespace sim
