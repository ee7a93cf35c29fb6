#pragma once

#include <c10/core/Event.h>

#include <deque>
#include <unordered_map>

#include "hooks/recorder/homes.h"
#include "hooks/recorder/job.h"
#include "offload/use_order.h"

namespace memstow::recorder {

// Offloads an accelerator's storages to pinned main memory, and fetches them ahead of their ops.
//
// A kernel can reach pinned memory through its own address. So an offloaded storage is still a
// valid one of the device's, which is only slow to touch. It forecasts as main memory's pager does.
//
//   kDevice ──copy out──► kLeaving ──► kHome ──copy in──► kArriving ──► kDevice
//
// A storage points at the old place until the program's stream has waited for the copy. Device
// memory is taken and freed on that stream alone, so nothing needs `record_stream`, and the host
// never waits. The recorder's lock guards it.
class DevicePager {
 public:
  // A smaller storage is not worth a copy's launch.
  static constexpr std::size_t kLeastBytes = 16 * 1024;

  struct Operand {
    c10::Storage storage;
    bool is_written;
    // Whether so few of its bytes are read that it is not worth fetching.
    bool is_skimmed = false;
  };
  // Keeps an op's operands where they are, and on the device if they fit, for as long as it lives.
  // It takes the lock itself.
  class Running {
   public:
    struct Facts {
      std::size_t growth = 0;
      // Whether its schema says what it writes, and whether it may go on using the addresses.
      bool is_known = true, holds_addresses = false;
    };
    Running(Recorder& recorder, std::vector<Operand> operands, Facts facts);
    Running(const Running&) = delete;
    ~Running();
    static bool is_any_on_thread() { return innermost; }
    void note_results(c10::ArrayRef<c10::IValue> results);

   private:
    Recorder& recorder_;
    const std::vector<Operand> operands_;
    const Facts facts_;
    static inline thread_local Running* innermost = nullptr;
    Running* const outer_;
    // What the ops that it has called have made.
    std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> temporaries_;
  };

  explicit DevicePager(Recorder& recorder) : recorder_(recorder) {}

  void adopt(const c10::Storage& storage);
  void before_raw_write(c10::StorageImpl* storage);
  // Someone else's C++ that takes a pointer outside any op may keep it. This takes the lock itself.
  void hold_for_extension(c10::StorageImpl* storage);
  // Sets the barriers that have gone off since the last op.
  void watch_again();
  bool needs_barrier(c10::StorageImpl* storage) const;
  bool is_offloaded(c10::StorageImpl* storage) const;

  // Starts to free `bytes`, and `spare_bytes` more of what is idle. Returns how many it has found.
  std::size_t evict(Job& job, std::size_t bytes, std::size_t spare_bytes,
                    std::uint64_t least_distance = 0);
  // Frees the memory of the storage that began to leave first. False if none is leaving.
  bool finish_leaving();
  void finish_copies();
  // Ends offloading. What the device has no room for stays where it is.
  void bring_back();

  std::size_t leaving_bytes() const { return leaving_bytes_; }
  std::size_t offloaded_bytes() const { return offloaded_bytes_; }
  bool is_at_work() const { return offloaded_bytes_ || leaving_bytes_; }
  // How far below the limit storages start to leave, so that their copies overlap the work.
  std::size_t reserve_bytes(const Job& job) const;
  // What the next victim is likely to cost.
  double seconds_per_byte() const { return seconds_per_byte_ * (1 + is_writing_); }

  Homes homes;
  // Whether ops have gone unseen, so that other streams may be using any storage.
  bool was_blind = true;
  // While a graph is being captured, nothing may move or be asked about, and all that it touches
  // stays for good.
  static inline std::atomic<int> captures = 0;

 private:
  enum Place { kDevice, kLeaving, kHome, kArriving };
  struct Entry : offload::Uses {
    explicit Entry(const c10::Storage& storage) : weak(storage.getWeakStorageImpl()) {}
    c10::StorageImpl* impl() const { return weak._unsafe_get_target(); }

    c10::weak_intrusive_ptr<c10::StorageImpl> weak;
    // What the storage had when it was last seen. Anything else means that it has been replaced.
    const void* data = nullptr;
    std::size_t bytes = 0;
    c10::StreamId stream = 0;
    Place place = kDevice;
    // On the device, this is a copy with the same bytes. At home, the storage owns it.
    std::shared_ptr<char> home;
    // These four belong to a copy that is under way.
    std::uint64_t copied_at = 0;
    c10::Storage strong;
    std::optional<c10::Event> copied;
    c10::DataPtr incoming;
    int running_ops = 0;
    // Which raw pointer was the last one to it, and when that was taken.
    std::uint64_t raw_number = 0, raw_at = 0;
    // For one that is held: when its last copy is done.
    std::optional<c10::Event> settled;
    bool has_moved = false, is_held = false, has_barrier = false, was_read_in_vain = false;
  };
  struct AtHome;

  Entry* find(c10::StorageImpl* storage);
  Entry* track(const c10::Storage& storage);
  void refresh(Entry& entry);
  void sweep();
  bool can_move(const Entry& entry) const;
  bool watch(Entry& entry);
  // Keeps a storage at one address for good, on the device if it may and can be fetched.
  void hold(Entry& entry, bool may_fetch);
  void finish_use(c10::StorageImpl* storage);
  static std::shared_ptr<char> home_of(const Entry& entry);
  bool is_on_own_stream() const;
  std::size_t window_bytes(const Job& job) const;

  bool start_leaving(Job& job, Entry& entry);
  bool start_arriving(Job* job, Entry& entry);
  void start_copy(Entry& entry, void* to, const void* from, bool is_inward);
  // Lets the program's stream wait for the copy. The storage then takes its new place, or stays.
  void end_copy(Entry& entry, bool moves);
  void move_home(Entry& entry);
  void read_ahead(Job& job, std::size_t growth, const Entry* unforeseen);
  void read_pace();

  Recorder& recorder_;
  offload::UseOrder order_;
  std::unordered_map<c10::StorageImpl*, Entry> entries_;
  std::size_t sweep_at_ = 0;
  std::deque<Entry*> leaving_;
  std::vector<std::shared_ptr<char>> held_homes_;
  // Those whose barriers have gone off since the last op.
  std::vector<c10::StorageImpl*> unwatched_;
  std::uint64_t raw_count_ = 0, copy_count_ = 0;
  std::size_t leaving_bytes_ = 0;
  // A storage's deleter lowers this, on any thread.
  std::atomic<std::size_t> offloaded_bytes_ = 0;
  std::optional<c10::Stream> inward_, outward_;
  std::uint64_t next_read_ahead_ = 0;
  bool is_writing_ = true;

  // Some copies are timed, by events that are read once they have passed.
  struct Timing {
    c10::Event start, end;
    std::size_t bytes;
  };
  std::optional<Timing> timing_;
  double seconds_per_byte_ = 5e-11;
};

}  // namespace memstow::recorder
