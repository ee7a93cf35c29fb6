// The copies between an accelerator and pinned memory, and the change of a storage's address.
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "hooks/recorder/recorder.h"

namespace memstow::recorder {

constexpr std::uint64_t kCopiesForOneTiming = 16;

// The context of an offloaded storage's pointer.
struct DevicePager::AtHome {
  ~AtHome() { offloaded_bytes -= bytes; }
  static void destroy(void* context) { delete static_cast<AtHome*>(context); }

  std::shared_ptr<char> home;
  std::size_t bytes;
  std::atomic<std::size_t>& offloaded_bytes;
};

bool DevicePager::is_offloaded(c10::StorageImpl* storage) const {
  return storage->data_ptr().get_deleter() == &AtHome::destroy;
}

std::shared_ptr<char> DevicePager::home_of(const Entry& entry) {
  return static_cast<AtHome*>(entry.impl()->data_ptr().get_context())->home;
}

void DevicePager::start_copy(Entry& entry, void* to, const void* from, bool is_inward) {
  const c10::Device device = recorder_.device, host(c10::kCPU);
  std::optional<c10::Stream>& stream = is_inward ? inward_ : outward_;
  if (!stream) stream = c10::impl::VirtualGuardImpl(device.type()).getNewStream(device);
  // The program's stream may still be using either end.
  c10::Event ready(device.type());
  ready.record(recorder_.stream);
  ready.block(*stream);
  const bool is_due = copy_count_++ % kCopiesForOneTiming == 0;
  if (is_due) read_pace();
  std::optional<Timing> timing;
  if (is_due && !timing_) {
    const auto flag = c10::EventFlag::BACKEND_DEFAULT;
    timing = Timing{{device.type(), flag}, {device.type(), flag}, entry.bytes};
    timing->start.record(*stream);
  }
  {
    const c10::StreamGuard on_stream(*stream);
    const OwnOps own;
    as_bytes(storage_over(to, entry.bytes, is_inward ? device : host))
        .copy_(as_bytes(storage_over(from, entry.bytes, is_inward ? host : device)), true);
  }
  if (timing) timing->end.record(*stream), timing_ = std::move(timing);
  entry.has_moved = true;
  entry.copied.emplace(device.type()).record(*stream);
}

void DevicePager::read_pace() {
  if (!timing_ || !timing_->end.query()) return;
  // A small copy's time is mostly its launch, so it counts for little.
  const auto bytes = static_cast<double>(timing_->bytes), weight = bytes / (bytes + (64 << 20));
  const double seconds = timing_->start.elapsedTime(timing_->end) / 1000;
  seconds_per_byte_ += weight * (seconds / bytes - seconds_per_byte_);
  timing_.reset();
}

bool DevicePager::start_leaving(Job& job, Entry& entry) {
  if (!can_move(entry)) return false;
  c10::Storage storage(entry.weak.lock());
  if (!storage) return false;
  recorder_.release_later(storage);
  if (std::exchange(was_blind, false)) {
    c10::impl::VirtualGuardImpl(recorder_.device.type())
        .synchronizeDevice(recorder_.device.index());
  }
  is_writing_ = !entry.home;
  if (entry.home) return move_home(entry), true;
  auto home = homes.take(entry.bytes, static_cast<std::size_t>(job.most_pinned_bytes));
  job.is_host_full |= !home;
  if (!home) return false;
  const bool is_watched = watch(entry);
  start_copy(entry, home.get(), entry.data, /*is_inward=*/false);
  entry.home = std::move(home);
  entry.strong = std::move(storage);
  entry.place = kLeaving;
  entry.copied_at = order_.now();
  leaving_.push_back(&entry);
  leaving_bytes_ += entry.bytes;
  job.bytes_written += entry.bytes;
  // Without a barrier, a raw write in the meantime would be lost.
  if (!is_watched) end_copy(entry, /*moves=*/true);
  return true;
}

void DevicePager::move_home(Entry& entry) {
  // The block may belong to another stream, which would reuse it at once.
  c10::impl::VirtualGuardImpl(recorder_.device.type())
      .recordDataPtrOnStream(entry.impl()->data_ptr(), recorder_.stream);
  char* const data = entry.home.get();
  offloaded_bytes_ += entry.bytes;
  auto* const context = new AtHome{std::move(entry.home), entry.bytes, offloaded_bytes_};
  entry.impl()->set_data_ptr_noswap({data, context, &AtHome::destroy, recorder_.device});
  entry.data = data;
  entry.place = kHome;
}

bool DevicePager::start_arriving(Job* job, Entry& entry) {
  c10::Storage storage(entry.weak.lock());
  if (!storage) return false;
  recorder_.release_later(storage);
  try {
    const c10::StreamGuard on_own_stream(recorder_.stream);
    entry.incoming = storage.allocator()->allocate(entry.bytes);
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
  start_copy(entry, entry.incoming.get(), entry.data, /*is_inward=*/true);
  entry.strong = std::move(storage);
  entry.place = kArriving;
  entry.stream = recorder_.stream.id();
  watch(entry);
  if (job) job->bytes_read += entry.bytes;
  return true;
}

void DevicePager::end_copy(Entry& entry, bool moves) {
  if (!entry.copied) return;
  entry.copied->block(recorder_.stream);
  entry.copied.reset();
  moves &= entry.impl()->data() == entry.data && entry.impl()->nbytes() == entry.bytes;
  if (entry.place == kLeaving) {
    leaving_.erase(std::find(leaving_.begin(), leaving_.end(), &entry));
    leaving_bytes_ -= entry.bytes;
    entry.place = kDevice;
    if (moves) move_home(entry);
  } else if (moves) {
    // It can leave again without a copy, for as long as nothing writes to it.
    if (entry.has_barrier) entry.home = home_of(entry);
    entry.data = entry.incoming.get();
    entry.impl()->set_data_ptr_noswap(std::move(entry.incoming));
    entry.place = kDevice;
  } else {
    entry.incoming.clear();
    entry.place = kHome;
  }
  recorder_.release_later(std::exchange(entry.strong, {}));
}

bool DevicePager::finish_leaving() {
  if (leaving_.empty()) return false;
  end_copy(*leaving_.front(), /*moves=*/true);
  return true;
}

void DevicePager::finish_copies() {
  for (auto& [storage, entry] : entries_) end_copy(entry, /*moves=*/true);
}

}  // namespace memstow::recorder
