#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "hooks/op_log.h"

namespace memstow::forecast {

// An op log, with what follows from it: which storages autograd held, and which steps to judge by.
struct Program {
  static constexpr std::size_t kNever = SIZE_MAX;

  // Times are positions in `ops`.
  struct Storage {
    std::size_t bytes;
    bool is_mapped, is_older;
    std::size_t birth;
    // It is gone before this op.
    std::size_t death = kNever;
  };
  struct Operand {
    std::size_t storage, offset, bytes;
    bool is_written, is_skimmed, is_blank;
  };
  enum class Phase { kForward, kBackward, kUpdate };
  struct Op {
    std::vector<Operand> operands;
    std::vector<std::size_t> results;
    std::size_t scratch_bytes = 0;
    double seconds = 0;
    // What it takes more under fit, since it is a part of a loss by rows.
    double extra_seconds = 0;
    Phase phase = Phase::kForward;
    bool is_repeatable = false;
    // What happens after it: autograd saves these, lets go of those, and the program of the last.
    std::vector<std::size_t> saved, unsaved, released;
  };

  // Throws std::invalid_argument if the events contradict one another.
  explicit Program(std::span<const MemstowEvent> events);

  std::vector<Storage> storages;
  std::vector<Op> ops;
  // The ops before this one only warm up, as a first step does.
  std::size_t first_judged_op = 0;
  // Of the judged ops. A program without steps counts as 0 of them.
  std::size_t steps = 0;
  double seconds = 0;
  // If not, a step is a backward pass.
  bool has_updates = false;
  // The most that the program held at once, and how far that may be off, since some memory was
  // taken by no op, as a compiled graph's is.
  std::size_t peak_bytes = 0, unseen_bytes = 0;

 private:
  void measure_peak();
  void compute_loss_by_rows(std::size_t first_op);
  void find_holders();
};

}  // namespace memstow::forecast
