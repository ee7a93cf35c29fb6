#include "forecast/program.h"

#include <algorithm>
#include <stdexcept>

namespace memstow::forecast {
namespace {

constexpr std::size_t kMostJudgedSteps = 3;
// As in torch/_fit/loss/by_rows.py.
constexpr std::size_t kMostSliceBytes = 4 << 20, kSlicesAtOnce = 3;

struct Moment {
  std::size_t op;
  double seconds;
};

bool reads(const Program::Op& op, std::size_t storage) {
  return std::ranges::count(op.operands, storage, &Program::Operand::storage) > 0;
}

}  // namespace

Program::Program(std::span<const MemstowEvent> events) {
  std::vector<Moment> step_ends, backward_ends;
  std::vector<std::size_t> losses, unknown_bytes;
  Moment end{0, 0};
  Op next;
  for (const MemstowEvent& event : events) {
    const auto has = [&](MemstowEventFlag flag) { return (event.flags & flag) != 0; };
    const bool names_storage = event.kind == kMemstowOperand || event.kind == kMemstowDeath;
    if (names_storage &&
        (event.storage >= storages.size() || storages[event.storage].death != kNever)) {
      throw std::invalid_argument("the op log uses a storage that does not exist");
    }
    if (event.kind < kMemstowOlder) end = {ops.size(), event.seconds};
    switch (event.kind) {
      case kMemstowBackwardBegins:
        next.phase = Phase::kBackward;
        break;
      case kMemstowBackwardEnds:
        backward_ends.push_back(end), next.phase = Phase::kForward;
        break;
      case kMemstowUpdateBegins:
        next.phase = Phase::kUpdate;
        break;
      case kMemstowUpdateEnds:
        next.phase = Phase::kForward;
        break;
      case kMemstowStepEnds:
        step_ends.push_back(end);
        break;
      case kMemstowLossBegins:
        losses.push_back(ops.size());
        break;
      case kMemstowResult:
        next.results.push_back(storages.size());
        [[fallthrough]];
      case kMemstowOlder:
        storages.push_back(
            {event.bytes, has(kMemstowIsMapped), event.kind == kMemstowOlder, ops.size()});
        break;
      case kMemstowOperand: {
        const std::size_t bytes = storages[event.storage].bytes;
        const std::size_t offset = std::min<std::size_t>(event.offset, bytes);
        next.operands.push_back(
            {event.storage, offset, std::min<std::size_t>(event.bytes, bytes - offset),
             has(kMemstowIsWritten), has(kMemstowIsSkimmed), has(kMemstowIsBlank)});
        break;
      }
      case kMemstowOp:
        next.scratch_bytes = event.bytes, next.seconds = event.seconds;
        next.is_repeatable = has(kMemstowIsRepeatable) && next.phase == Phase::kForward;
        unknown_bytes.push_back(event.offset);
        ops.push_back(std::move(next));
        next = {}, next.phase = ops.back().phase;
        break;
      case kMemstowDeath:
        storages[event.storage].death = ops.size();
        break;
    }
  }
  // The first step makes the optimizer's state, and the second shows the pager the order of uses.
  has_updates = !step_ends.empty();
  const std::vector<Moment>& ends = has_updates ? step_ends : backward_ends;
  const std::size_t count = ends.size();
  const std::size_t warm_steps =
      count - std::min(count, std::clamp<std::size_t>(count, 3, 2 + kMostJudgedSteps) - 2);
  const Moment start = warm_steps ? ends[warm_steps - 1] : Moment{0, 0};
  if (!ends.empty()) end = ends.back();
  ops.resize(end.op);
  first_judged_op = start.op, steps = ends.size() - warm_steps;
  seconds = end.seconds - start.seconds;
  std::size_t least = SIZE_MAX;
  for (std::size_t at = first_judged_op; at < ops.size(); ++at) {
    least = std::min(least, unknown_bytes[at]);
    unseen_bytes = std::max(unseen_bytes, unknown_bytes[at] - least);
  }
  measure_peak();
  for (const std::size_t first_op : losses) compute_loss_by_rows(first_op);
  find_holders();
}

void Program::measure_peak() {
  std::vector<std::size_t> changes(ops.size() + 1);
  for (const Storage& storage : storages) {
    changes[std::min(storage.birth, ops.size())] += storage.bytes;
    changes[std::min(storage.death, ops.size())] -= storage.bytes;
  }
  for (std::size_t at = 0, live = 0; at < ops.size(); ++at) {
    peak_bytes = std::max(peak_bytes, (live += changes[at]) + ops[at].scratch_bytes);
  }
}

// PyTorch's loss makes logs from the logits, then the logs' gradient, and then the logits'. The
// loss by rows saves the logits in place of the logs, and makes only the last, in their place.
void Program::compute_loss_by_rows(std::size_t first_op) {
  const auto next_in_backward_to_read = [&](std::size_t storage) {
    const std::size_t end = std::min(storages[storage].death, ops.size());
    for (std::size_t at = storages[storage].birth; at < end; ++at) {
      const Op& op = ops[at];
      if (op.phase == Phase::kBackward && op.results.size() == 1 && reads(op, storage)) return at;
    }
    return kNever;
  };
  if (first_op >= ops.size()) return;
  Op& softmax = ops[first_op];
  if (softmax.operands.size() != 1 || softmax.results.size() != 1) return;
  const std::size_t logits = softmax.operands[0].storage, logs = softmax.results[0];
  const std::size_t second_op = next_in_backward_to_read(logs);
  if (second_op == kNever || storages[logits].bytes < storages[logs].bytes) return;
  const std::size_t of_logs = ops[second_op].results[0];
  const std::size_t third_op = next_in_backward_to_read(of_logs);
  if (third_op == kNever) return;
  const std::size_t end =
      std::min(std::max(storages[logs].death, storages[of_logs].death), ops.size());
  for (std::size_t at = first_op; at < end; ++at) {
    for (Operand& operand : ops[at].operands) {
      if (at < third_op && operand.storage == logs) operand.storage = logits;
    }
    std::erase_if(ops[at].operands, [&](const Operand& operand) {
      return operand.storage == logs || operand.storage == of_logs;
    });
  }
  softmax.results.clear(), ops[second_op].results.clear();
  softmax.scratch_bytes = ops[third_op].scratch_bytes =
      std::min(storages[logs].bytes / 16, kMostSliceBytes) * kSlicesAtOnce;
  ops[second_op].extra_seconds = softmax.seconds;
  storages[logs].birth = storages[of_logs].birth = kNever;
  storages[logits].death = std::max(storages[logits].death, third_op);
}

// The log has no word of autograd. But what an op of a forward pass makes, and a backward pass then
// reads or frees, must have been saved. If it dies in that pass, nothing else was holding it.
void Program::find_holders() {
  std::vector<std::size_t> last_forward_use(storages.size(), kNever), pass_end = last_forward_use;
  std::vector<std::size_t> made_in_pass;
  std::vector<bool> is_read_back(storages.size());
  for (std::size_t at = 0, backward_start = 0; at < ops.size(); ++at) {
    const Op& op = ops[at];
    if (op.phase == Phase::kForward) {
      for (const std::size_t each : op.results)
        made_in_pass.push_back(each), last_forward_use[each] = at;
      for (const Operand& each : op.operands) {
        if (pass_end[each.storage] == kNever) last_forward_use[each.storage] = at;
      }
    }
    if (op.phase != Phase::kBackward) {
      backward_start = at + 1;
      continue;
    }
    for (const Operand& each : op.operands) is_read_back[each.storage] = true;
    if (at + 1 < ops.size() && ops[at + 1].phase == Phase::kBackward) continue;
    for (const std::size_t each : std::exchange(made_in_pass, {})) {
      const std::size_t death = storages[each].death;
      if (death > backward_start && (death <= at || is_read_back[each])) pass_end[each] = at;
    }
  }
  for (std::size_t each = 0; each < storages.size(); ++each) {
    const Storage& storage = storages[each];
    if (storage.birth >= ops.size()) continue;
    std::size_t last = std::max(storage.death, storage.birth + 1) - 1;
    if (pass_end[each] != kNever) {
      ops[last_forward_use[each]].saved.push_back(each);
      ops[std::min(last, pass_end[each])].unsaved.push_back(each);
      if (last < pass_end[each]) last = last_forward_use[each];
    }
    if (last < ops.size()) ops[last].released.push_back(each);
  }
}

}  // namespace memstow::forecast
