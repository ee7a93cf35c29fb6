#include "tape/eviction.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace memstow::tape {
namespace {

// Dropping a value that is needed within this share of the pass frees its bytes only briefly.
constexpr double kNearShare = 1.0 / 16;

bool has_recipe_and_bytes(const Storage& storage, std::size_t least_bytes) {
  const Value& value = *storage.value;
  return value.maker && value.stays() && value.bytes >= least_bytes;
}

struct Candidate {
  // This orders a heap, whose top is then the cheapest, and the oldest among equals.
  bool operator<(const Candidate& other) const {
    return price != other.price ? price > other.price : order > other.order;
  }
  double price;
  std::uint64_t order;
  Storage* storage;
};

}  // namespace

bool can_drop(const Storage& storage) {
  return has_recipe_and_bytes(storage, kLeastDroppedBytes) && !storage.is_shared();
}

std::size_t Evictor::evict(const Demand& demand) {
  std::vector<Candidate> heap;
  const auto offer = [&](Storage& storage) {
    // All of an op's results come back at once, so one that makes most of a pass saves nothing.
    const Op& maker = *storage.value->maker;
    if (maker.results.size() > 3 && maker.result_bytes > tape_.pass_bytes() / 2) return false;
    if (!demand.is_nested && !suits_one_level(storage)) return false;
    const double price = seconds_per_byte(storage, demand.is_nested);
    if (price > demand.most_seconds_per_byte) return false;
    heap.push_back({price, storage.value->maker->order, &storage});
    return true;
  };
  for (const std::shared_ptr<Storage>& storage : tape_.storages()) {
    if (has_recipe_and_bytes(*storage, demand.least_bytes)) offer(*storage);
  }
  std::make_heap(heap.begin(), heap.end());
  std::size_t freed = 0;
  double last_price = 0;
  while (!heap.empty() && freed < demand.bytes + demand.spare_bytes) {
    std::pop_heap(heap.begin(), heap.end());
    const Candidate best = heap.back();
    heap.pop_back();
    Storage& storage = *best.storage;
    if (freed >= demand.bytes && (demand.is_nested || best.price > 2 * last_price)) break;
    if (storage.is_shared() || storage.is_offloaded()) continue;
    // Its neighbors may have been dropped since it was last measured.
    measure(storage);
    if (seconds_per_byte(storage, demand.is_nested) > best.price) {
      if (offer(storage)) std::push_heap(heap.begin(), heap.end());
      continue;
    }
    if (!demand.is_nested) {
      if (!suits_one_level(storage)) continue;
      largest_segment_bytes_ = std::max(largest_segment_bytes_, storage.segment_bytes);
    }
    has_nested_ |= demand.is_nested;
    tape_.drop(storage);
    freed += storage.value->bytes;
    last_price = best.price;
  }
  return freed;
}

double Evictor::seconds_per_byte(const Storage& storage, bool is_nested) const {
  const Value& value = *storage.value;
  const auto bytes = static_cast<double>(value.bytes);
  const double own = std::max(storage.own_seconds, value.maker->seconds);
  const double seconds = is_nested ? std::max(own, storage.segment_seconds) : own;
  const double near = kNearShare * static_cast<double>(tape_.pass_bytes());
  const double distance = static_cast<double>(tape_.distance_to(storage)) + bytes;
  const auto made = static_cast<double>(std::max(value.maker->result_bytes, value.bytes));
  const double price = seconds / made + check_cost_.per_storage / bytes + check_cost_.per_byte;
  return price * std::max(1.0, near / distance);
}

bool Evictor::suits_one_level(const Storage& storage) const {
  // What has just come back for the backward pass would have to come back a second time.
  // Only a segment that nesting has made too large is worth that.
  const std::uint64_t soon = has_nested_ ? 2 * largest_segment_bytes_ : tape_.pass_bytes();
  if (storage.is_reached && tape_.distance_to(storage) <= soon) return false;
  const auto bytes = static_cast<double>(storage.value->bytes);
  const double most = std::sqrt(static_cast<double>(tape_.pass_bytes()) * bytes);
  return static_cast<double>(storage.segment_bytes) <= std::max(most, bytes);
}

void Evictor::measure(Storage& storage) {
  const std::uint64_t visit = tape_.new_visit();
  double seconds = 0;
  std::size_t bytes = storage.value->bytes;
  std::vector<Value*> dropped;
  const auto is_new = [&](Value* value) {
    if (!value || value->visit == visit || value->stays()) return false;
    value->visit = visit;
    if (value->storage && value->storage->is_dropped) bytes += value->bytes;
    return true;
  };
  const auto charge = [&](Op& op) {
    if (std::exchange(op.visit, visit) != visit) seconds += op.seconds;
  };
  const auto walk_to_inputs = [&](bool stops_at_dropped) {
    while (!open_.empty()) {
      Op* const op = open_.back()->maker;
      open_.pop_back();
      if (!op) continue;
      charge(*op);
      for (Value* const input : op->inputs) {
        if (!is_new(input)) continue;
        const bool is_dropped = input->storage && input->storage->is_dropped;
        (is_dropped && stops_at_dropped ? dropped : open_).push_back(input);
      }
    }
  };
  open_ = {storage.value};
  walk_to_inputs(true);
  storage.own_seconds = seconds;
  open_ = dropped;
  walk_to_inputs(false);
  for (open_ = {storage.value}; !open_.empty();) {
    const Value* const value = open_.back();
    open_.pop_back();
    for (Op* const reader : value->readers) {
      for (Value* const result : reader->results) {
        if (is_new(result)) charge(*reader), open_.push_back(result);
      }
    }
  }
  storage.segment_seconds = seconds;
  storage.segment_bytes = bytes;
}

}  // namespace memstow::tape
