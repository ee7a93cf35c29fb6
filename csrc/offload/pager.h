#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <thread>
#include <unordered_map>

#include "device/host_memory.h"
#include "hooks/hook_api.h"
#include "manager/device_allocator.h"
#include "offload/mover.h"

namespace memstow::offload {

// Holds main memory's tensors and arrays to a limit, by moving their pages to files and back.
//
// A block never changes its address, and is valid wherever its bytes are. So the pager need not
// hear of every access. Hearing of an op only lets it fetch the operands, and learn what is next.
//
//   pager.cpp     the blocks, and what it is told
//   eviction.cpp  what leaves
//   fetching.cpp  what comes back
//   workers.cpp   reading ahead and writing behind
//   watcher.cpp   the room that the machine has, and accesses that nobody announced
//
// Thread-safe. Its lock comes after the recorder's and before the heap's, and it calls no Python.
class Pager final : private ForkAware {
 public:
  // Smaller blocks share system pages with others, and always stay.
  static constexpr std::size_t kLeastBlockBytes = kSmallLimit;

  struct Settings {
    // The most resident bytes. The room that the machine or container has bounds them too.
    std::size_t limit_bytes = kUnlimited;
    // If set, the limit rises to what is in use, and so nothing in use ever leaves.
    bool is_soft = false;
    std::vector<std::string> folders = {};
    // How many processes draw on the same free memory.
    std::size_t sharers = 1;
    // Stands in for the system's figures, in tests and forecasts.
    MemoryInfo (*read_memory)() = nullptr;
    // Without threads, nothing moves except within a call.
    bool has_threads = true;
  };
  struct Figures {
    std::size_t limit_bytes, offloaded_bytes, peak_offloaded_bytes;
    // The highest that resident and offloaded bytes have been together.
    std::size_t peak_total_bytes;
    std::uint64_t bytes_read, bytes_written;
    // How long the program has waited for it.
    double seconds;
  };
  using Spans = std::span<const MemstowSpan>;
  using MakeMover = std::function<std::unique_ptr<Mover>(Heap&, Disk&)>;

  explicit Pager(DeviceAllocator& allocator, const MakeMover& make_mover = {});
  ~Pager();

  // Starts to hold a limit, or changes it. A forked child has none until it calls this.
  void start(Settings settings);
  // What is offloaded stays valid. `brings_back` fetches it, as far as the machine has room.
  void stop(bool brings_back);

  // For blocks of kLeastBlockBytes or more. One that finds no room gets a file's pages.
  void* allocate(Kind kind, Request request, Source source);
  // Like DeviceAllocator::reallocate().
  void* reallocate(Kind kind, void* block, Request request, Source source);
  // Call this before any block that it may know is freed.
  void forget(void* block) noexcept;
  // Takes on a block of malloc's, or one in a private mapping of a file. False if it is neither.
  bool adopt(void* block, std::size_t bytes, bool is_mapped);
  bool knows(void* block);

  // Returns whether `bytes` more now fit.
  bool make_room(std::size_t bytes);
  MemstowOffer offer();
  // Notes an op's operands, which stay until end_op().
  MemstowNeed begin_op(Spans operands);
  // Makes them resident as far as they fit, and reads ahead. False if the disk has failed.
  bool fetch(Spans operands);
  void end_op() noexcept { --running_ops_, --own_running_ops_; }

  std::size_t offloaded_bytes(const void* data, std::size_t bytes);
  Figures figures();
  std::optional<DiskError> take_error();

 private:
  using Lock = std::unique_lock<std::mutex>;
  struct Block {
    std::size_t bytes;
    Origin origin;
    bool is_array;
    bool has_pieces = false;
  };
  // Which pieces may leave. Each takes in those before it.
  enum class Reach { kIdle, kRecent, kInUse };
  struct Demand {
    // It frees `bytes` within its reach, and `spare_bytes` more from idle pieces.
    std::size_t bytes, spare_bytes;
    Reach reach;
    std::uint64_t least_distance = 0;
  };
  // Names a piece across a time without the lock.
  struct Ticket {
    char* data;
    std::uint64_t number;
  };

  // pager.cpp. From here on, all need the lock.
  template <typename Start>
  void cut(char* data, Block& block, Start start);
  void cut_resident(char* data, Block& block);
  void* allocate_in_file(Lock& lock, Request request, Source source);
  void forget_locked(void* block) noexcept;
  Pieces pieces_in(const void* data, std::size_t bytes);
  Piece* piece_at(char* data);
  std::size_t limit() const;
  std::size_t resident_bytes() { return allocator_.live_bytes() + promised_bytes_; }
  std::size_t free_bytes() { return subtract_or_zero(limit(), resident_bytes()); }
  void note_total();
  void bring_back(const Pieces& pieces);

  // eviction.cpp
  std::size_t window_bytes() const;
  std::size_t slack_bytes() const;
  bool make_room(Lock& lock, std::size_t bytes, Reach reach);
  std::size_t evict(const Demand& demand);
  Pieces choose_victims(const Demand& demand);
  double price_of(const Piece& piece) const;
  void set_leaving(Piece& piece, bool is_leaving);

  // fetching.cpp
  void admit(Piece& piece);
  bool load(Lock& lock, Spans operands);
  void prepare_writes(Spans operands);
  void read_ahead(const Piece* fetched);

  // workers.cpp
  void start_thread(const char* name, void (Pager::*run)(Lock&));
  bool start_workers();
  void read_soon(const Piece& piece, bool is_urgent);
  void read_in_background(Lock& lock);
  void write_in_background(Lock& lock);
  void write_batch(Lock& lock, char* buffer);

  // watcher.cpp
  void watch(Lock& lock);
  Clock::duration read_room(Lock& lock);
  void catch_up();
  void sweep(bool releases_clean_pages);
  void rescue(int error);

  void before_fork() noexcept override;
  void after_fork_in_parent() noexcept override;
  void after_fork_in_child() noexcept override;

  DeviceAllocator& allocator_;
  Heap& heap_;
  std::mutex mutex_;
  std::condition_variable has_reads_, has_writes_, has_written_, wakes_watcher_;
  Settings settings_;
  bool is_on_ = false, is_stopping_ = false;
  // If so, the parent has taken the room, and a block that finds none gets a file's pages.
  bool has_paging_parent_ = false;

  Disk disk_;
  const std::unique_ptr<Mover> own_mover_;
  Mover& mover_ = *own_mover_;
  UseOrder order_;
  std::unordered_map<void*, Block> blocks_;
  // Blocks are cut into pieces only while there is a limit.
  std::map<char*, Piece> pieces_;
  // The user's files, by path.
  std::map<std::string, std::weak_ptr<Descriptor>> sources_;

  // Bytes that have been given room, and are about to be allocated.
  std::size_t promised_bytes_ = 0;
  std::size_t soft_limit_bytes_ = 0, room_bytes_ = kUnlimited;
  // Whether the page cache has too little room for what is offloaded.
  bool is_cache_short_ = false;
  std::atomic<int> running_ops_ = 0;
  static inline thread_local int own_running_ops_ = 0;
  std::uint64_t next_read_ahead_ = 0, last_ticket_ = 0;
  double victim_price_ = 0;
  // The share of its window that reading ahead may use. It halves with each piece read in vain.
  double trust_ = 1;

  std::vector<std::thread> threads_;
  bool has_tried_workers_ = false, has_workers_ = false;
  std::deque<Ticket> reads_, writes_;
  std::size_t leaving_bytes_ = 0;
  // The parts of RSS that the last sweep could not account for.
  ResidentSet unexplained_;
  Clock::time_point next_sweep_, next_collection_, next_writeback_;

  std::size_t peak_total_bytes_ = 0;
  double waited_seconds_ = 0;
};

// Makes the pieces of a block. start(piece) must count each one, or return false to end there.
template <typename Start>
void Pager::cut(char* data, Block& block, Start start) {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const Run pages = whole_system_pages({address, address + block.bytes});
  block.has_pieces = true;
  for (std::size_t first = pages.first, end = 0; first < pages.end; first = end) {
    // Cuts fall between huge pages.
    end = pages.end - first <= kMostPieceBytes ? pages.end
                                               : round_down(first + kMostPieceBytes, kPageBytes);
    Piece& piece = pieces_[data + (first - address)];
    piece.data = data + (first - address), piece.bytes = end - first;
    piece.origin = block.origin, piece.needs_sharing = block.is_array;
    order_.add(piece);
    if (!start(piece)) return;
  }
}

}  // namespace memstow::offload
