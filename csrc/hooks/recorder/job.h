#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <set>

#include "tape/eviction.h"

namespace memstow::recorder {

class Recorder;

enum Mode : std::int64_t { kIdle, kWatch, kRecord };
enum Fault : std::int64_t { kNoFault, kDiffers, kLost };

// What Python sets and reads without a call. The layout is that of `Panel` in recorder.py.
struct Panel {
  std::int64_t mode = kIdle;
  // The most live bytes, as the allocator counts them. It rises when it cannot be met.
  std::int64_t limit = 0;
  // Watching turns into recording when live bytes pass this.
  std::int64_t tripwire = INT64_MAX;
  // Whether the limit is only a goal, which is not worth nested recomputing.
  std::int64_t is_soft = 0;
  // Whether the device's pager can offload any storage. It then holds the limit in every mode.
  std::int64_t is_paged = 0;
  std::int64_t is_in_backward = 0, is_in_update = 0;
  // A call's serial number in the high half, and its module's number in the low half.
  tape::Place place = 0;
  // What `Job::offload` could free, and at what price. A pager's price is at least this.
  std::int64_t movable_bytes = 0;
  double offload_seconds_per_byte = 0;
  // The TensorImpl whose next slot must keep its present values, whatever is written to it later.
  std::int64_t snapshot = 0;
  std::int64_t least_dropped_bytes = tape::kLeastDroppedBytes;
  std::int64_t most_pinned_bytes = 0;

  std::int64_t slots = 0, unpacks = 0;
  std::int64_t dropped_bytes = 0, largest_saved_bytes = 0;
  // Whether an allocation passed the limit because nothing was left to free.
  std::int64_t is_exhausted = 0;
  std::int64_t fault = kNoFault;
  double extra_seconds = 0;
  // The highest live bytes that it saw, and what there was at that time.
  std::int64_t peak_bytes = 0, activations_at_peak = 0, movable_at_peak = 0;
  double progress_at_peak = 0;
  // What an accelerator's pager has copied, and the seconds of the copies that ops had to wait for.
  std::int64_t bytes_read = 0, bytes_written = 0;
  double copy_seconds = 0;
  // Whether a storage had to stay because no more main memory could be pinned.
  std::int64_t is_host_full = 0;
};

inline std::int32_t module_of(tape::Place place) { return static_cast<std::int32_t>(place); }

// The recorder's side of one budget. Autograd's slots keep it alive. The recorder's lock guards all
// but the panel.
struct Job : Panel {
  explicit Job(Recorder& of) : recorder(of) {}

  Recorder& recorder;
  // A Python callable that takes a number of bytes, or null. Python owns it.
  std::atomic<void*> offload = nullptr;
  // The most times that any op of a module's call has been recomputed.
  std::map<tape::Place, std::uint32_t> recomputed;
  std::map<std::int32_t, tape::Reason> kept;
  // The modules whose ops once gave other bytes when they were recomputed.
  std::set<std::int32_t> distrusted;
  double recomputed_seconds = 0;
};

}  // namespace memstow::recorder
