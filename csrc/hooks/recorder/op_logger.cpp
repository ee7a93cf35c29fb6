#include "hooks/recorder/op_logger.h"

#include <ATen/SavedTensorHooks.h>

#include "hooks/recorder/call.h"
#include "hooks/recorder/paging.h"

namespace memstow::recorder {
namespace {

// They take 16 MiB, and stand for some 100,000 ops.
constexpr std::size_t kMostEvents = 1 << 19;
// If more bytes than this have gone and no recent storage has died, all are looked at.
constexpr std::int64_t kMostUnexplainedBytes = 32 * 1024;

std::atomic<OpLogger*> the_logger = nullptr;
thread_local bool is_logging_thread = false;

bool is_in_main_memory(const at::Tensor& tensor) {
  return is_plain(tensor) && tensor.is_cpu() && tensor.numel() &&
         !tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

}  // namespace

OpLogger& OpLogger::start(Recorder::ReadLiveBytes read, void* allocator) {
  is_logging_thread = true;
  return *(the_logger = new OpLogger(read, allocator));
}

OpLogger* OpLogger::of_thread() {
  return is_logging_thread && the_logger.load()->is_on_ ? the_logger.load() : nullptr;
}

void* OpLogger::allocate(std::size_t bytes, void* (*allocate)(std::size_t)) {
  void* const block = allocate(bytes);
  if (OpLogger& logger = *the_logger; logger.is_on_ && bytes >= kMostUnexplainedBytes) {
    // Two threads may race here, and the lower figure then stands. That is near enough.
    logger.peak_bytes_ = std::max<std::size_t>(logger.peak_bytes_, logger.read_(logger.allocator_));
  }
  return block;
}

void OpLogger::call(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack& stack) {
  const double entered = seconds_now();
  const OpFacts& facts = facts_of(op);
  const auto arguments = torch::jit::last(stack, op.schema().arguments().size());
  if (facts.is_foreach || facts.is_see_through(arguments)) {
    return op.redispatchBoxed(keys_after(keys), &stack);
  }
  find_deaths(/*among_all=*/false);
  // An op that only writes to lists, as a fused optimizer's does, counts as one op for each item.
  const bool is_divisible = facts.writes && !facts.returns_tensors;
  std::map<std::int32_t, std::vector<MemstowEvent>> operands;
  std::size_t operand_bytes = 1;
  for_each_tensor(arguments, [&](const at::Tensor& tensor, Position position) {
    if (!is_in_main_memory(tensor)) return;
    const bool is_written = facts.access[position.index] != OpFacts::kRead;
    const bool is_skimmed = facts.skims_first && position.index == 0;
    const bool is_blank =
        facts.access[position.index] == OpFacts::kOverwrite && fills_storage(tensor);
    const MemstowSpan span = paging::span_of(tensor, is_written);
    operands[is_divisible ? std::max(position.item, 0) : 0].push_back(
        {kMemstowOperand,
         std::uint8_t(kMemstowIsWritten * is_written | kMemstowIsSkimmed * is_skimmed |
                      kMemstowIsBlank * is_blank),
         number_of(tensor, kMemstowOlder),
         std::uint64_t(tensor.storage_offset() * tensor.itemsize()), span.bytes, 0});
    operand_bytes += span.bytes;
  });
  if (operands.empty()) operands[0];
  const bool is_repeatable =
      facts.reason_to_keep(arguments, c10::kCPU) == tape::Reason::kNotWorthIt &&
      c10::GradMode::is_enabled() && at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
  const auto unknown = static_cast<std::uint64_t>(std::max<std::int64_t>(unknown_bytes(), 0));
  peak_bytes_ = 0;
  const double begun = seconds_now();
  {
    const c10::impl::ExcludeDispatchKeyGuard inner_ops(kKey);
    op.redispatchBoxed(keys_after(keys), &stack);
  }
  const double seconds = seconds_now() - begun;
  // The kernel may have called Python, and that may have stopped the log.
  if (!is_on_) return;
  const std::size_t live = read_(allocator_);
  std::size_t scratch = std::max<std::size_t>(peak_bytes_, live) - live;
  for_each_tensor(torch::jit::last(stack, op.schema().returns().size()),
                  [&](const at::Tensor& tensor, Position) {
                    if (is_in_main_memory(tensor)) number_of(tensor, kMemstowResult);
                  });
  for (const auto& [item, own] : operands) {
    std::size_t bytes = 1;
    for (const MemstowEvent& operand : own) events_.push_back(operand), bytes += operand.bytes;
    events_.push_back({kMemstowOp, std::uint8_t(kMemstowIsRepeatable * is_repeatable), 0, unknown,
                       std::exchange(scratch, 0), seconds * double(bytes) / double(operand_bytes)});
  }
  last_unknown_bytes_ = unknown_bytes();
  start_ += seconds_now() - entered - seconds;
  if (events_.size() > kMostEvents) stop();
}

void OpLogger::mark(MemstowEventKind kind) {
  const double entered = seconds_now();
  find_deaths(/*among_all=*/true);
  events_.push_back({kind, 0, 0, 0, 0, entered - start_});
  start_ += seconds_now() - entered;
}

void OpLogger::stop() {
  // This one only says when the log ends.
  mark(kMemstowUpdateEnds);
  is_on_ = false;
  known_.clear();
}

std::uint32_t OpLogger::number_of(const at::Tensor& tensor, MemstowEventKind if_new) {
  c10::StorageImpl* const impl = recent_[uses_++ % recent_.size()] = storage_of(tensor);
  auto found = known_.find(impl);
  // A storage that has been resized is another block, from its next use on.
  if (if_new == kMemstowOlder && found != known_.end() && found->second.bytes != impl->nbytes()) {
    bury(std::exchange(found, known_.end()));
  }
  if (found != known_.end()) return found->second.number;
  const bool is_mapped = paging::may_be_mapped(*impl);
  known_.emplace(impl, Known{tensor.storage().getWeakStorageImpl(), storage_count_, impl->nbytes(),
                             is_mapped});
  known_bytes_ += impl->nbytes() * !is_mapped;
  events_.push_back(
      {if_new, std::uint8_t(kMemstowIsMapped * is_mapped), storage_count_, 0, impl->nbytes(), 0});
  return storage_count_++;
}

OpLogger::Table::iterator OpLogger::bury(Table::iterator dead) {
  events_.push_back({kMemstowDeath, 0, dead->second.number, 0, 0, 0});
  known_bytes_ -= dead->second.bytes * !dead->second.is_mapped;
  return known_.erase(dead);
}

void OpLogger::find_deaths(bool among_all) {
  for (c10::StorageImpl* const impl : recent_) {
    const auto found = known_.find(impl);
    if (found != known_.end() && found->second.weak.expired()) bury(found);
  }
  if (!among_all && unknown_bytes() + kMostUnexplainedBytes > last_unknown_bytes_) return;
  for (auto each = known_.begin(); each != known_.end();) {
    each = each->second.weak.expired() ? bury(each) : std::next(each);
  }
  last_unknown_bytes_ = unknown_bytes();
}

std::int64_t OpLogger::unknown_bytes() const {
  return static_cast<std::int64_t>(read_(allocator_)) - static_cast<std::int64_t>(known_bytes_);
}

}  // namespace memstow::recorder
