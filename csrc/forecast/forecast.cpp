#include "forecast/forecast.h"

#include "device/host_device.h"
#include "forecast/dry_mover.h"
#include "offload/pager.h"
#include "tape/eviction.h"

namespace memstow::forecast {
namespace {

using offload::Pager;
using Phase = Program::Phase;

// What the recorder takes to see an op, and to record one or run it again.
constexpr double kSeeingSeconds = 2e-6, kRecordingSeconds = 8e-6;
// Moving and recomputing also slow the kernels around them, through cold caches, small pages and
// threads that must wake again. No probe shows that. These are the ratios of the whole cost to the
// direct one, fitted to the models of benchmarks/advice.py.
constexpr double kPagingFactor = 1.8, kRecomputingFactor = 1.25;

class DryRun;

// One of the program's storages, or a copy or temporary that recomputing needs.
struct Block final : tape::Storage, std::enable_shared_from_this<Block> {
  Block(DryRun& of, std::size_t size) : run(of), bytes(size) {}
  ~Block() override { free(); }

  bool is_alive() const override { return is_in_program || is_wanted(); }
  bool is_shared() const override { return is_in_program || users; }
  bool is_offloaded() const override;
  void set_held(bool) override { free_if_dead(); }
  void drop() override;
  std::shared_ptr<Storage> copy() override;
  void leave() override { free_if_dead(); }

  void free();
  void free_if_dead() {
    if (!is_alive() && !users) free();
  }

  DryRun& run;
  const std::size_t bytes;
  char* data = nullptr;
  bool is_in_program = false;
  // The ops that are working on it.
  int users = 0;
  std::uint64_t stamp = 0;
};

using BlockPtr = std::shared_ptr<Block>;

// Keeps a block's bytes while an op needs them.
class InUse {
 public:
  InUse() = default;
  explicit InUse(BlockPtr block) : block_(std::move(block)) { ++block_->users; }
  InUse(InUse&&) = default;
  InUse& operator=(InUse other) noexcept { return std::swap(block_, other.block_), *this; }
  ~InUse() {
    if (block_) --block_->users, block_->free_if_dead();
  }
  Block& operator*() const { return *block_; }

 private:
  BlockPtr block_;
};

class DryRun {
 public:
  DryRun(const Program& program, const Paces& paces)
      : program_(program), paces_(paces), blocks_(program.storages.size()) {}

  Outcome run(std::size_t budget) {
    set_limit(0);
    mover_->is_mapping = true;
    for (std::size_t each = 0; each < blocks_.size(); ++each) {
      const Program::Storage& storage = program_.storages[each];
      // One that does not last is rather a batch from NumPy than a weight.
      const bool is_weight = storage.is_mapped && storage.death >= program_.ops.size();
      if (is_weight && storage.bytes >= Pager::kLeastBlockBytes) allocate(block_of(each));
    }
    mover_->is_mapping = false;
    set_limit(budget);
    Pager::Figures before = pager_.figures();
    Phase phase = Phase::kUpdate;
    // Once the budget has been passed, the rest would be slow and of no use.
    for (std::size_t at = 0; at < program_.ops.size() && outcome_.peak_bytes <= budget; ++at) {
      if (at == program_.first_judged_op) {
        outcome_ = {outcome_.peak_bytes}, mover_->seconds = 0, before = pager_.figures();
      }
      const Program::Op& op = program_.ops[at];
      if (std::exchange(phase, op.phase) != op.phase) {
        tape_.trim();
        if (phase == Phase::kForward) tape_.begin_pass(), evictor_.begin_pass();
      }
      call(op);
      hand_over(op);
    }
    outcome_.paging_seconds = kPagingFactor * (outcome_.paging_seconds + mover_->seconds);
    outcome_.recomputing_seconds *= kRecomputingFactor;
    outcome_.bytes_read = pager_.figures().bytes_read - before.bytes_read;
    outcome_.bytes_written = pager_.figures().bytes_written - before.bytes_written;
    return outcome_;
  }

  void allocate(Block& block) {
    if (block.bytes < Pager::kLeastBlockBytes) {
      pager_.make_room(block.bytes);
      block.data =
          static_cast<char*>(allocator_.allocate(Kind::kHeap, block.bytes, Source::kTorch));
    } else {
      const std::size_t idle = idle_bytes();
      block.data = static_cast<char*>(pager_.allocate(Kind::kHeap, block.bytes, Source::kTorch));
      const std::size_t fresh = subtract_or_zero(block.bytes, subtract_or_zero(idle, idle_bytes()));
      outcome_.paging_seconds += paces_.faulting.seconds_for(fresh);
      outcome_.do_ops_fit &= !block.is_offloaded();
    }
    note_peak();
  }

  void deallocate(char* data) {
    pager_.forget(data);
    allocator_.deallocate(data);
  }

  std::size_t offloaded_bytes(const Block& block) {
    return block.data ? pager_.offloaded_bytes(block.data, block.bytes) : 0;
  }

  void take_checksum(const Block& block) {
    const auto [per_byte, per_storage] = tape::kCheckCostOnCpu;
    outcome_.recomputing_seconds += (per_byte * static_cast<double>(block.bytes) + per_storage) / 2;
  }

 private:
  static MemoryInfo ample_memory() { return {kUnlimited / 4, kUnlimited / 4}; }

  void set_limit(std::size_t bytes) {
    limit_ = bytes;
    pager_.start({.limit_bytes = bytes, .read_memory = &ample_memory, .has_threads = false});
  }

  std::size_t idle_bytes() {
    return subtract_or_zero(allocator_.heap().reserved_bytes(), allocator_.live_bytes());
  }

  void note_peak() { outcome_.peak_bytes = std::max(outcome_.peak_bytes, allocator_.live_bytes()); }

  Block& block_of(std::size_t storage) {
    BlockPtr& block = blocks_[storage];
    if (!block) {
      block = std::make_shared<Block>(*this, program_.storages[storage].bytes);
      block->is_in_program = true;
    }
    return *block;
  }

  // Asks the levers in the order of Recorder::make_room_by_paging().
  void make_room(std::size_t bytes) {
    const MemstowOffer offer = pager_.offer();
    const auto excess = [&](std::size_t more) {
      return subtract_or_zero(allocator_.live_bytes() + more, limit_);
    };
    const auto evict = [&](std::size_t more, double price) {
      if (excess(more)) evictor_.evict({excess(more), limit_ / tape::kLimitsPerSpare, price});
    };
    if (!excess(bytes + offer.reserve_bytes)) return;
    tape_.sweep();
    tape_.release_unprofitable();
    evict(bytes + offer.reserve_bytes, offer.seconds_per_byte);
    if (!pager_.make_room(bytes)) evict(bytes, std::numeric_limits<double>::infinity());
  }

  InUse make(Block& block) {
    InUse in_use(block.shared_from_this());
    if (!block.data && block.bytes) make_room(block.bytes), allocate(block);
    return in_use;
  }

  InUse make_temporary(std::size_t bytes) { return make(*std::make_shared<Block>(*this, bytes)); }

  void call(const Program::Op& op) {
    std::vector<InUse> in_use;
    std::vector<MemstowSpan> spans;
    for (const Program::Operand& operand : op.operands) {
      Block& block = block_of(operand.storage);
      in_use.emplace_back(block.shared_from_this());
      if (op.phase == Phase::kBackward && !block.saves.empty()) tape_.reach(block, block.stamp);
      if (block.is_dropped) recompute(block);
      make(block);
      if (operand.is_skimmed || block.bytes < Pager::kLeastBlockBytes) continue;
      spans.push_back({block.data + operand.offset, operand.bytes, operand.is_written});
    }
    const MemstowNeed need = pager_.begin_op(spans);
    if (!spans.empty() && need.must_fetch) {
      if (need.missing_bytes) make_room(need.missing_bytes);
      pager_.fetch(spans);
      note_peak();
      for (const MemstowSpan& span : spans) {
        outcome_.do_ops_fit &= !pager_.offloaded_bytes(span.data, span.bytes);
      }
    }
    std::vector<tape::Storage*> made;
    tape::Op* const recorded = begin_record(op, made);
    for (const std::size_t result : op.results) in_use.push_back(make(block_of(result)));
    make_temporary(op.scratch_bytes);
    pager_.end_op();
    outcome_.recomputing_seconds += op.extra_seconds + kSeeingSeconds;
    if (op.phase != Phase::kForward) return;
    for (const std::size_t result : op.results) {
      tape_.add(blocks_[result], blocks_[result]->bytes, tape::Reason::kUnrecordable, 0);
      made.push_back(blocks_[result].get());
    }
    if (!recorded) return;
    // The tape only passes the call on, so this one needs no owner.
    tape_.finish_op(recorded, {std::shared_ptr<void>(), &op}, made, op.seconds, 0);
    outcome_.recomputing_seconds += kRecordingSeconds;
  }

  // Tells the tape what an op reads and writes. `made` gets the operands that it could make again.
  tape::Op* begin_record(const Program::Op& op, std::vector<tape::Storage*>& made) {
    const auto has_recipe = [&](const Program::Operand& operand) {
      const tape::Value* const value = blocks_[operand.storage]->value;
      return value &&
             (operand.is_blank ? value->reason != tape::Reason::kOlder : bool(value->maker));
    };
    bool is_repeatable = op.is_repeatable;
    for (const Program::Operand& operand : op.operands) {
      const bool is_small = blocks_[operand.storage]->bytes <= tape::kMostCopiedBytes;
      is_repeatable &=
          !operand.is_written || has_recipe(operand) || (is_small && !op.results.empty());
    }
    std::vector<tape::Value*> inputs;
    for (const Program::Operand& operand : is_repeatable ? op.operands : decltype(op.operands){}) {
      const BlockPtr& block = blocks_[operand.storage];
      if (!block->value) tape_.add(block, block->bytes, tape::Reason::kOlder, 0);
      if (!operand.is_blank) inputs.push_back(block->value);
    }
    tape::Op* const recorded = is_repeatable ? tape_.begin_op(std::move(inputs), true) : nullptr;
    for (const Program::Operand& operand : op.operands) {
      Block* const block = blocks_[operand.storage].get();
      if (!operand.is_written || !block->value || std::ranges::count(made, block)) continue;
      if (has_recipe(operand)) made.push_back(block);
      tape_.overwrite(*block, tape::Reason::kNotWorthIt, 0, op.phase == Phase::kUpdate);
    }
    return recorded;
  }

  void hand_over(const Program::Op& op) {
    for (const std::size_t storage : op.saved) {
      Block& block = block_of(storage);
      if (block.value) block.stamp = tape_.save(block);
    }
    for (const std::size_t storage : op.unsaved) {
      Block& block = block_of(storage);
      if (!block.saves.empty()) tape_.unsave(block, block.stamp);
      block.free_if_dead();
    }
    for (const std::size_t storage : op.released) {
      Block& block = block_of(storage);
      block.is_in_program = false;
      block.free_if_dead();
    }
  }

  void recompute(Block& dropped) {
    std::optional<tape::Plan> plan = tape_.plan(dropped);
    if (!plan) return;
    const auto block_for = [](const tape::Plan::Variable& variable) {
      return std::static_pointer_cast<Block>(variable.storage);
    };
    std::vector<InUse> values;
    for (const tape::Plan::Variable& variable : plan->variables) {
      values.push_back(variable.is_given ? InUse(block_for(variable)) : InUse());
    }
    for (const tape::Plan::Step& step : plan->steps) {
      for (const std::size_t number : step.results) {
        if (number == tape::Plan::kUnused) continue;
        const BlockPtr home = block_for(plan->variables[number]);
        const bool is_restored = home && home->is_dropped;
        values[number] = is_restored ? make(*home) : make_temporary(plan->variables[number].bytes);
        if (is_restored) take_checksum(*home), tape_.note_restored(*home);
      }
      make_temporary(static_cast<const Program::Op*>(step.call.get())->scratch_bytes);
      outcome_.recomputing_seconds += step.seconds + kRecordingSeconds;
      for (const std::size_t number : step.inputs) {
        // The pager does not hear of these ops, so they read from the mappings.
        const std::size_t away = offloaded_bytes(*values[number]);
        outcome_.paging_seconds += paces_.reading.seconds_for(away);
        if (!--plan->variables[number].uses) values[number] = {};
      }
      for (const std::size_t number : step.results) {
        if (number != tape::Plan::kUnused && !plan->variables[number].uses) values[number] = {};
      }
    }
  }

  const Program& program_;
  const Paces paces_;
  std::size_t limit_ = 0;
  Outcome outcome_;
  // Its blocks are only addresses, since nothing touches them.
  HostDevice device_;
  DeviceAllocator allocator_{device_};
  DryMover* mover_ = nullptr;
  Pager pager_{allocator_, [this](Heap& heap, offload::Disk& disk) {
                 auto mover = std::make_unique<DryMover>(heap, disk, paces_);
                 mover_ = mover.get();
                 return mover;
               }};
  std::vector<BlockPtr> blocks_;
  tape::Tape tape_;
  tape::Evictor evictor_{tape_, tape::kCheckCostOnCpu};
};

bool Block::is_offloaded() const { return run.offloaded_bytes(*this) > 0; }

void Block::drop() {
  run.take_checksum(*this);
  free();
}

std::shared_ptr<tape::Storage> Block::copy() {
  const auto made = std::make_shared<Block>(run, bytes);
  run.allocate(*made);
  return made;
}

void Block::free() {
  if (data) run.deallocate(std::exchange(data, nullptr));
}

}  // namespace

Outcome run(const Program& program, std::size_t budget, const Paces& paces) {
  return std::make_unique<DryRun>(program, paces)->run(budget);
}

}  // namespace memstow::forecast
