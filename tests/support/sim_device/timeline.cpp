#include "timeline.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

namespace sim {
namespace {

void join(Clock& clock, const Clock& other) {
  for (auto [stream, tick] : other) clock[stream] = std::max(clock[stream], tick);
}

}  // namespace

Timeline& Timeline::get() {
  // Tensors are still freed while the process exits.
  static auto* timeline = new Timeline;
  return *timeline;
}

void Timeline::add_region(Range range, bool is_pinned) {
  std::lock_guard lock(mutex_);
  regions_[range.begin] = {range.size, is_pinned, {}};
}

void Timeline::remove_region(void* begin) {
  std::lock_guard lock(mutex_);
  auto* address = static_cast<char*>(begin);
  finish_touching({address, regions_.at(address).size}, copies_.end());
  regions_.erase(address);
}

bool Timeline::is_pinned(const void* address) {
  std::lock_guard lock(mutex_);
  const Region* region = region_of(address);
  return region && region->is_pinned;
}

Timeline::Region* Timeline::region_of(const void* address) {
  auto after = regions_.upper_bound(static_cast<const char*>(address));
  if (after == regions_.begin()) return nullptr;
  auto& [begin, region] = *std::prev(after);
  return address < begin + region.size ? &region : nullptr;
}

uint64_t Timeline::order(c10::Stream stream, const std::vector<Operand>& operands,
                         const char* name) {
  const c10::StreamId key = key_of(stream);
  Clock& clock = streams_[key];
  join(clock, host_);
  const uint64_t tick = ++clock[key];
  for (const Operand& operand : operands) {
    Region* region = operand.range.size ? region_of(operand.range.begin) : nullptr;
    if (!region) continue;
    for (const Use& use : region->uses) {
      const bool conflicts = (use.operand.is_written || operand.is_written) &&
                             use.operand.range.overlaps(operand.range);
      TORCH_CHECK(!conflicts || use.tick <= clock[use.stream],
                  "race on the simulated device: ", name, " on stream ", stream.id(),
                  " did not wait for ", use.name, " on stream ", use.stream / kDeviceCount,
                  ", which ", use.operand.is_written ? "writes" : "reads", " the same memory");
    }
    std::erase_if(region->uses, [&](const Use& use) {
      const bool is_implied = operand.range.covers(use.operand.range) &&
                              use.tick <= clock[use.stream] &&
                              (operand.is_written || !use.operand.is_written);
      return is_implied || use.tick <= host_[use.stream];
    });
    region->uses.push_back({operand, key, tick, name});
  }
  return tick;
}

void Timeline::launch(c10::Stream stream, const std::vector<Operand>& operands, const char* name) {
  std::lock_guard lock(mutex_);
  order(stream, operands, name);
  for (const Operand& operand : operands) finish_touching(operand.range, copies_.end());
}

void Timeline::copy_later(c10::Stream stream, char* destination, char* source, size_t size) {
  std::lock_guard lock(mutex_);
  const Range to{destination, size}, from{source, size};
  const uint64_t tick = order(stream, {{to, true}, {from, false}}, "a copy");
  if (speeds.bus_bytes) streams_[key_of(stream)][kTime] += uint64_t(1e12 * size / speeds.bus_bytes);
  copies_.push_back({to, from, key_of(stream), tick});
  std::set<c10::StreamId> copying;
  for (const Copy& copy : copies_) copying.insert(copy.stream);
  counters_.streams_copying = std::max<int64_t>(counters_.streams_copying, copying.size());
}

void Timeline::retire(c10::StreamId stream, Range block) {
  std::lock_guard lock(mutex_);
  finish_touching(block, copies_.end());
  std::erase_if(region_of(block.begin)->uses, [&](const Use& use) { return use.stream == stream; });
}

void Timeline::finish(Copies::iterator copy) {
  finish_touching(copy->destination, copy);
  finish_touching(copy->source, copy);
  std::memcpy(copy->destination.begin, copy->source.begin, copy->source.size);
  copies_.erase(copy);
}

void Timeline::finish_touching(Range range, Copies::iterator end) {
  for (auto next = copies_.begin(); next != end;) {
    const auto copy = next++;
    if (copy->destination.overlaps(range) || copy->source.overlaps(range)) finish(copy);
  }
}

Clock Timeline::record(c10::Stream stream) {
  std::lock_guard lock(mutex_);
  return streams_[key_of(stream)];
}

void Timeline::wait(c10::Stream stream, const Clock& event) {
  std::lock_guard lock(mutex_);
  join(streams_[key_of(stream)], event);
}

void Timeline::wait_on_host(const Clock& event, bool is_counted) {
  std::lock_guard lock(mutex_);
  counters_.synchronizations += is_counted;
  const uint64_t time = host_[kTime];
  join(host_, event);
  if (!is_counted) host_[kTime] = time;
  for (auto next = copies_.begin(); next != copies_.end();) {
    const auto copy = next++;
    if (copy->tick <= host_[copy->stream]) finish(copy);
  }
}

void Timeline::wait_for_device(c10::DeviceIndex device) {
  Clock everything;
  {
    std::lock_guard lock(mutex_);
    for (const auto& [key, clock] : streams_) {
      if (key % kDeviceCount == device) join(everything, clock);
    }
  }
  wait_on_host(everything);
}

void Timeline::spend(c10::Stream stream, double seconds) {
  std::lock_guard lock(mutex_);
  streams_[key_of(stream)][kTime] += uint64_t(1e12 * seconds);
}

void Timeline::count(int64_t Counters::* counter, int64_t amount) {
  std::lock_guard lock(mutex_);
  counters_.*counter += amount;
}

Counters Timeline::take_counters() {
  std::lock_guard lock(mutex_);
  return std::exchange(counters_, {});
}

}  // namespace sim

extern "C" void sim_set_speeds(sim::Speeds speeds) { sim::Timeline::get().speeds = speeds; }

extern "C" sim::Counters sim_take_counters() { return sim::Timeline::get().take_counters(); }
