#pragma once

#include <span>

#include "order/dataflow.h"

namespace memstow::recompute {

using order::Bytes;
using order::InPlace;

// Ops by index. One may appear many times, and a read sees the latest write of its storage.
using Sequence = std::vector<int>;

inline constexpr int kNone = -1;

// A forward and backward graph, reduced to what decides which values to recompute.
struct Problem {
  struct Op {
    std::vector<int> after;  // ops that are not pure, and must run earlier
    std::vector<int> reads;  // each storage once
    std::vector<int> writes;
    std::vector<InPlace> in_place;  // all onto one written storage
    bool is_pure;                   // it may run any number of times, or never
  };

  std::vector<Op> ops;
  std::vector<Bytes> sizes;
  // By storage: the pure op that can write it again, or kNone.
  std::vector<int> maker;
  // The op that separates forward from backward, or kNone. What it reads is returned to the caller,
  // and so lives to the end and is never overwritten.
  int turn = kNone;
  // By storage: whether its forward value is dropped at the turn, so that backward must recompute
  // it.
  std::vector<bool> is_forgotten;
};

// The lifetimes and live bytes that one sequence of ops produces. Reusing a Timeline for many
// sequences avoids allocations.
class Timeline {
 public:
  // One write of a storage. `death` is the step of its last read.
  struct Value {
    int storage, birth, death;
    int earlier;  // the value before it in the same storage, or kNone
  };

  explicit Timeline(const Problem& problem) : problem_(&problem) {}

  // Evaluates a sequence, without the pure ops that nothing needs and without any kNone. Returns
  // false if a read finds no value.
  bool assign(const Sequence& sequence);

  int length() const { return static_cast<int>(ops.size()); }
  // The indices of the values that a step reads, in the order of the op's reads.
  std::span<const int> reads_at(int step) const {
    return {reads_.begin() + first_read_[step], reads_.begin() + first_read_[step + 1]};
  }
  // The indices of the values that a step writes are from this one up to that of the next step.
  int first_value_of(int step) const;
  bool may_read(const Value& value, int step) const {
    return !(problem_->is_forgotten[value.storage] && value.birth <= turn_step && turn_step < step);
  }
  // The area above `target`, in bytes times steps.
  double excess_over(Bytes target) const;

  Sequence ops;
  std::vector<int> positions;  // by step: where its op stood in the sequence that was given
  std::vector<Value> values;
  std::vector<Bytes> during;     // by step
  std::vector<int> overwritten;  // by step: a storage, or kNone
  Bytes peak = 0;
  int peak_step = 0;
  int turn_step = kNone;

 private:
  void keep_what_is_needed(const Sequence& sequence);
  bool bind_reads();
  void count_bytes();

  const Problem* problem_;
  std::vector<int> reads_, first_read_, latest_;
};

// The timeline of a sequence. Throws std::invalid_argument if a read finds no value.
Timeline timeline_of(const Problem& problem, const Sequence& sequence);

}  // namespace memstow::recompute
