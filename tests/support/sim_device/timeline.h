// The order of work on the simulated devices: streams, events, and copies that have yet to happen.
//
// A kernel runs when it is launched. A copy to or from pinned memory happens as late as it may:
// when the host waits for it, or when later work touches its bytes. So a host that does not wait
// sees stale bytes. Work on a stream that does not wait is an error, which vector clocks find.
#pragma once

#include <c10/core/Stream.h>

#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <vector>

namespace sim {

inline constexpr auto kType = c10::DeviceType::PrivateUse1;
inline constexpr int kDeviceCount = 2;

struct Range {
  char* begin = nullptr;
  size_t size = 0;

  bool overlaps(Range other) const {
    return begin < other.begin + other.size && other.begin < begin + size;
  }
  bool covers(Range other) const {
    return begin <= other.begin && other.begin + other.size <= begin + size;
  }
};

struct Operand {
  Range range;
  bool is_written;
};

// For each stream, how much of its work comes before some point.
using Clock = std::map<c10::StreamId, uint64_t>;
// Under this key it has the simulated time, in picoseconds.
inline constexpr c10::StreamId kTime = -1;

// The layout is that of `Speeds` in __init__.py. All are zero while the real clock is in use.
struct Speeds {
  double flops = 0, memory_bytes = 0, bus_bytes = 0;
};

// The layout is that of `Counters` in __init__.py.
struct Counters {
  int64_t kernels = 0;
  int64_t synchronizations = 0;
  int64_t bytes_to_device = 0;
  int64_t bytes_to_host = 0;
  // What kernels read or wrote in pinned memory, through its own address.
  int64_t bytes_across_bus = 0;
  // The most streams that had unfinished copies at one time.
  int64_t streams_copying = 0;
};

class Timeline {
 public:
  static Timeline& get();

  // Memory is followed by regions: the allocator's blocks, and pinned ranges.
  void add_region(Range range, bool is_pinned);
  void remove_region(void* begin);
  bool is_pinned(const void* address);

  // Call this before a kernel, or a copy that happens at once, touches its operands.
  void launch(c10::Stream stream, const std::vector<Operand>& operands, const char* name);
  void copy_later(c10::Stream stream, char* destination, char* source, size_t size);
  // Lets `stream` finish with a block, as `record_stream` asks of the allocator.
  void retire(c10::StreamId stream, Range block);

  Clock record(c10::Stream stream);
  void wait(c10::Stream stream, const Clock& event);
  void wait_on_host(const Clock& event, bool is_counted = true);
  void wait_for_device(c10::DeviceIndex device);

  // Lets simulated time pass on a stream.
  void spend(c10::Stream stream, double seconds);
  Speeds speeds;

  void count(int64_t Counters::* counter, int64_t amount);
  Counters take_counters();

 private:
  struct Use {
    Operand operand;
    c10::StreamId stream;
    uint64_t tick;
    const char* name;
  };
  struct Region {
    size_t size;
    bool is_pinned;
    std::vector<Use> uses;
  };
  struct Copy {
    Range destination, source;
    c10::StreamId stream;
    uint64_t tick;
  };
  using Copies = std::list<Copy>;

  Region* region_of(const void* address);
  uint64_t order(c10::Stream stream, const std::vector<Operand>& operands, const char* name);
  void finish(Copies::iterator copy);
  void finish_touching(Range range, Copies::iterator end);

  std::mutex mutex_;
  std::map<const char*, Region> regions_;
  std::map<c10::StreamId, Clock> streams_;
  Clock host_;
  Copies copies_;
  Counters counters_;
};

c10::Stream current_stream(c10::DeviceIndex device);
c10::DeviceIndex current_device();

// Tells apart the streams of all devices, each of which has a stream 0.
inline c10::StreamId key_of(c10::Stream stream) {
  return stream.id() * kDeviceCount + stream.device_index();
}

}  // namespace sim
