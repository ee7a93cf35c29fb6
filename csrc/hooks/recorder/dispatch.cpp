// What happens to each op: room is made for it, its writes are announced, and it is recorded.
#include "hooks/recorder/dispatch.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "hooks/recorder/paging.h"
#include "hooks/recorder/recorder.h"
#include "hooks/recorder/trial.h"

namespace memstow::recorder {
namespace {

using tape::kMostCopiedBytes;
using tape::Reason;
using Use = Call::Operand::Use;

// An op's time is revised only for a clear change, so that steps come to make the same choices.
constexpr double kFasterBy = 0.6;

// Whether an argument means the same later, and holds no tensor's bytes.
bool is_constant(const c10::IValue& value) {
  if (value.isList()) return value.toListRef().empty() || is_constant(value.toListRef()[0]);
  return value.isNone() || value.isTensor() || value.isInt() || value.isDouble() ||
         value.isBool() || value.isDevice() || value.isString() || value.isComplexDouble() ||
         value.isGenerator();
}

class Dispatch {
 public:
  Dispatch(Recorder& recorder, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
           torch::jit::Stack& stack, c10::ArrayRef<c10::IValue> arguments)
      : recorder_(recorder),
        op_(op),
        facts_(facts_of(op)),
        keys_(keys),
        stack_(stack),
        arguments_(arguments) {}

  Dispatch(const Dispatch&) = delete;

  ~Dispatch() {
    if (operands_.empty() && !recorded_) return;
    const Recorder::Lock lock(recorder_);
    if (recorded_) recorder_.tape.finish_op(recorded_, nullptr, {}, 0, 0);
    for (Operand& operand : operands_) {
      if (!operand.storage || !operand.is_counted) continue;
      --operand.storage->running_ops;
      if (!recorder_.borrowed.count(operand.storage->impl())) operand.storage->watch();
    }
  }

  void run() {
    {
      const Recorder::Lock lock(recorder_);
      job_ = recorder_.job();
      if (job_ && (job_->mode != kIdle || job_->is_paged)) find_cost();
    }
    const bool is_cpu = recorder_.device.is_cpu(), is_paged = job_ && job_->is_paged;
    std::optional<DevicePager::Running> on_device;
    if (is_paged && !is_cpu) {
      const bool holds_addresses = facts_.is_communication || facts_.has(kNeverAgain);
      on_device.emplace(
          recorder_, paged_operands(),
          DevicePager::Running::Facts{cost_->growth, facts_.is_known, holds_addresses});
    } else if (cost_ && !is_cpu) {
      recorder_.make_room(cost_->growth);
    }
    // On the CPU, the ops that a foreach op calls fetch their own operands, a few at a time.
    is_see_through_ = is_paged && is_cpu && facts_.is_foreach;
    const paging::Operands on_host(is_paged && is_cpu && !is_see_through_, recorder_, facts_,
                                   arguments_);
    // State cannot be offloaded under a generator's lock, so that is done before.
    if (is_recording_ && facts_.generator >= 0 && job_->movable_bytes) {
      std::size_t bytes = guess_growth(op_, arguments_);
      for_each_tensor(arguments_, [&](const at::Tensor& tensor, Position) {
        if (is_plain(tensor)) bytes += 4 * tensor.numel();
      });
      recorder_.make_room(bytes, /*is_certain=*/false);
    }
    make_room_for_copies();
    prepare();
    const bool is_new_kind = call_ && !facts_.writes && !failed_results_;
    std::optional<Trial> trial;
    if (is_new_kind) trial.emplace(arguments_, inputs());
    call_kernel();
    if (call_) find_results();
    if (trial && call_ && !call_->results.empty()) {
      failed_results_ = trial->run_again(*call_, keys_, stack_);
      const Recorder::Lock lock(recorder_);
      recorder_.trials[kind_] = *failed_results_;
    }
    if (is_recording_) record();
    if (on_device) on_device->note_results(results());
  }

 private:
  struct Operand {
    at::Tensor tensor;
    Position position;
    Use use;
    std::shared_ptr<TensorStorage> storage;
    bool is_counted = false;
    // Whether a write to it leaves a value that this op can make again.
    bool has_recipe = false;
  };

  c10::ArrayRef<c10::IValue> results() const {
    return torch::jit::last(stack_, op_.schema().returns().size());
  }

  bool is_on_device(const at::Tensor& tensor) const {
    return is_plain(tensor) &&
           (recorder_.device.is_cpu() ? tensor.is_cpu() : tensor.device() == recorder_.device);
  }

  std::vector<DevicePager::Operand> paged_operands() const {
    std::vector<DevicePager::Operand> found;
    for_each_tensor(arguments_, [&](const at::Tensor& tensor, Position position) {
      if (!is_on_device(tensor)) return;
      const bool is_written = facts_.is_known && facts_.access[position.index] != OpFacts::kRead;
      const bool is_skimmed = facts_.skims_first && position.index == 0;
      found.push_back({tensor.storage(), is_written && !facts_.is_reshaping, is_skimmed});
    });
    // Some collectives take lists of lists.
    for (const c10::IValue& argument :
         facts_.is_communication ? arguments_ : decltype(arguments_)()) {
      if (!argument.isList() || argument.isTensorList()) continue;
      for_each_tensor(argument.toListRef(), [&](const at::Tensor& tensor, Position) {
        if (is_on_device(tensor)) found.push_back({tensor.storage(), true});
      });
    }
    return found;
  }

  void find_cost() {
    // Under its own hooks the program saves as it likes, and a backward pass saves nothing.
    is_recording_ = job_->mode == kRecord && !Recorder::is_bystander && !job_->is_in_update &&
                    (c10::GradMode::is_enabled() || !job_->is_in_backward) &&
                    !c10::InferenceMode::is_enabled() &&
                    at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
    if (!is_recording_ && recorder_.device.is_cpu()) return;
    kind_ = Trial::kind_of(op_, arguments_);
    cost_ = recorder_.cost_of(op_, arguments_, kind_);
  }

  // Nothing can be evicted under the recorder's lock, where inputs may be copied.
  void make_room_for_copies() {
    if (!job_ || job_->mode == kIdle || (!is_recording_ && !facts_.writes)) return;
    std::size_t bytes = 0;
    {
      const Recorder::Lock lock(recorder_);
      for_each_tensor(arguments_, [&](const at::Tensor& tensor, Position position) {
        if (!is_on_device(tensor) || !facts_.is_known) return;
        c10::StorageImpl* const impl = storage_of(tensor);
        if (facts_.access[position.index] == OpFacts::kRead) {
          const bool is_foreign = !impl->resizable() && !recorder_.weights.count(impl);
          if (is_foreign && fills_storage(tensor)) bytes += impl->nbytes();
          if (impl->nbytes() <= kMostCopiedBytes && !tensor.requires_grad())
            bytes += impl->nbytes();
        } else if (const TensorStorage* const found = recorder_.find(impl)) {
          const bool is_needed = !found->value->maker && !found->value->readers.empty();
          if (is_needed || !found->snapshots.empty()) bytes += impl->nbytes();
        }
      });
    }
    if (bytes) recorder_.before_allocation(bytes);
  }

  // Decides whether the op could run again, and tells the tape of all that it reads and writes.
  void prepare() {
    for_each_tensor(arguments_, [&](const at::Tensor& tensor, Position position) {
      if (!is_on_device(tensor) || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
      const auto access = facts_.is_known ? facts_.access[position.index] : OpFacts::kRead;
      const bool is_blank =
          access == OpFacts::kOverwrite && (fills_storage(tensor) || !storage_of(tensor)->nbytes());
      const Use use = is_blank                   ? Use::kBlank
                      : access == OpFacts::kRead ? Use::kRead
                                                 : Use::kWritten;
      operands_.push_back({tensor, position, use, nullptr});
    });
    reason_ = is_see_through_ ? Reason::kUnrecordable
                              : facts_.reason_to_keep(arguments_, recorder_.device);
    is_see_through_ |= reason_ != Reason::kNotWorthIt && facts_.is_see_through(arguments_);
    const Recorder::Lock lock(recorder_);
    if (!is_recording_ && recorder_.tape.storages().empty()) return operands_.clear();
    const bool is_on_other_stream =
        !recorder_.device.is_cpu() &&
        c10::impl::VirtualGuardImpl(recorder_.device.type()).getStream(recorder_.device) !=
            recorder_.stream;
    if (is_on_other_stream) reason_ = Reason::kOtherStream;
    for (Operand& operand : operands_) {
      if (TensorStorage* const found = recorder_.find(storage_of(operand.tensor))) {
        operand.storage = found->shared_from_this();
      }
    }
    if (is_recording_ && reason_ == Reason::kNotWorthIt) capture();
    // Without a write barrier, an unknown op has to be taken for one that writes to everything.
    const bool may_write_all = facts_.is_communication || facts_.has(kNeverAgain) ||
                               (!facts_.is_known && !MEMSTOW_WRITE_BARRIER);
    for (Operand& operand : operands_) {
      if (!operand.storage || !operand.storage->value) continue;
      const bool is_written = operand.use != Use::kRead && !facts_.is_reshaping;
      if (is_written || may_write_all || (is_on_other_stream && operand.storage->value->maker)) {
        recorder_.before_write(*operand.storage, reason_);
      }
      // PyTorch's copy-on-write needs the write barrier for itself.
      if (facts_.has(kNeverAgain)) operand.storage->unwatch();
      operand.is_counted = !is_see_through_;
      operand.storage->running_ops += operand.is_counted;
    }
  }

  // Whether NumPy, a file or another process could change a tensor's bytes unseen.
  bool is_unwatched(Operand& operand) const {
    c10::StorageImpl& storage = *storage_of(operand.tensor);
    if (recorder_.borrowed.count(&storage)) return false;
    const bool is_own_block = storage.data_ptr().get() == storage.data_ptr().get_context();
    if (!is_own_block || !storage.allocator()) return !recorder_.weights.count(&storage);
    if (storage.resizable()) return false;
    // A view for NumPy has been made. If it is still about, it counts as one more holder.
    return follow(operand).other_holders(/*is_in_use=*/true) > 1 + operand.tensor.is_view();
  }

  TensorStorage& follow(Operand& operand) const {
    if (!operand.storage) {
      TensorStorage* const found = recorder_.find(storage_of(operand.tensor));
      operand.storage =
          (found ? *found : recorder_.follow(operand.tensor.storage(), Reason::kOlder, 0))
              .shared_from_this();
    }
    return *operand.storage;
  }

  // Starts the op's record, or else sets `reason_`.
  void capture() {
    if (job_->distrusted.count(module_of(job_->place))) return void(reason_ = Reason::kFailedCheck);
    if (const auto found = recorder_.trials.find(kind_); found != recorder_.trials.end()) {
      failed_results_ = found->second;
      if (failed_results_ == Trial::kAllFail) return void(reason_ = Reason::kNondeterministic);
    }
    bool makes_something = facts_.returns_tensors;
    for (Operand& operand : operands_) {
      const c10::StorageImpl* const storage = storage_of(operand.tensor);
      const tape::Value* const value = operand.storage ? operand.storage->value : nullptr;
      const bool is_small = storage->nbytes() <= kMostCopiedBytes;
      if (operand.use == Use::kBlank) {
        operand.has_recipe = operand.storage && !operand.storage->is_older;
        for (const Operand& other : operands_) {
          if (&other != &operand && storage_of(other.tensor) == storage)
            operand.use = Use::kWritten;
        }
      }
      if (operand.use == Use::kWritten) {
        operand.has_recipe = value && value->maker;
        if (!operand.has_recipe && !(is_small && facts_.returns_tensors)) {
          return void(reason_ = value && value->reason != Reason::kOlder ? value->reason : reason_);
        }
      }
      if (is_unwatched(operand)) {
        operand.has_recipe = false;
        // Such an input is copied, unless keeping the op's results takes less.
        const bool is_worth_a_copy =
            operand.use == Use::kRead && 2 * storage->nbytes() <= guess_growth(op_, arguments_);
        if (!is_small && !is_worth_a_copy) return void(reason_ = Reason::kUnwatchedInput);
      }
      makes_something |= operand.has_recipe;
    }
    if (!makes_something) return;
    auto call = std::make_shared<Call>(op_, recorder_.device);
    if (!copy_arguments(*call)) return void(reason_ = Reason::kUnrecordable);
    std::vector<tape::Value*> inputs;
    for (Operand& operand : operands_) {
      call->operands.push_back({operand.position, Geometry(operand.tensor), operand.use});
      if (operand.use != Use::kBlank) inputs.push_back(value_to_read(operand));
    }
    recorded_ = recorder_.tape.begin_op(std::move(inputs), c10::GradMode::is_enabled());
    call_ = std::move(call);
  }

  tape::Value* value_to_read(Operand& operand) {
    c10::StorageImpl* const impl = storage_of(operand.tensor);
    // The program may have had a pointer to a small buffer since before recording began.
    const bool may_have_pointers = recorder_.device.is_cpu() && !operand.tensor.requires_grad() &&
                                   (!operand.storage || operand.storage->is_older);
    if ((may_have_pointers && impl->nbytes() <= kMostCopiedBytes) || is_unwatched(operand)) {
      const c10::Storage& copy = copies_.emplace_back(copy_of(operand.tensor.storage()));
      return recorder_.follow(copy, Reason::kOlder, 0).value;
    }
    tape::Value* const value = follow(operand).value;
    // A raw write may have been a resize.
    if (!value->maker && value->readers.empty()) value->bytes = impl->nbytes();
    return value;
  }

  // The device's tensors are left out. Returns false if some other argument cannot be kept.
  bool copy_arguments(Call& call) const {
    if (!std::all_of(arguments_.begin(), arguments_.end(), is_constant)) return false;
    for (const c10::IValue& argument : arguments_) {
      call.arguments.push_back(argument.isList()        ? argument.toList().copy()
                               : argument.isGenerator() ? c10::IValue()
                                                        : argument);
    }
    bool can_keep = true;
    for_each_tensor(arguments_, [&](const at::Tensor& tensor, Position position) {
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
      at::Tensor kept;
      if (!is_on_device(tensor)) {
        can_keep &= tensor.is_cpu() && !tensor.is_pinned() &&
                    storage_of(tensor)->nbytes() <= kMostCopiedBytes &&
                    facts_.access[position.index] == OpFacts::kRead;
        if (can_keep) kept = Geometry(tensor).over(copy_of(tensor.storage()));
      }
      c10::IValue& argument = call.arguments[position.index];
      if (position.item < 0) {
        argument = std::move(kept);
      } else {
        argument.toList().set(position.item, std::move(kept));
      }
    });
    return can_keep;
  }

  std::vector<c10::Storage> inputs() const {
    std::vector<c10::Storage> storages;
    for (const Operand& operand : operands_) storages.push_back(operand.tensor.storage());
    return storages;
  }

  void call_kernel() {
    if (!cost_) return redispatch();
    if (!recorder_.device.is_cpu()) return call_on_accelerator();
    const double start = seconds_now() - Recorder::seconds_making_room();
    redispatch();
    const double seconds = seconds_now() - Recorder::seconds_making_room() - start;
    // Page faults and other threads only ever add time.
    const Recorder::Lock lock(recorder_);
    if (!std::exchange(cost_->is_timed, true) || seconds < kFasterBy * cost_->seconds) {
      cost_->seconds = seconds;
    }
  }

  void call_on_accelerator() {
    std::optional<c10::Event> start, end;
    if (call_ && !cost_->is_timed && failed_results_) {
      start.emplace(recorder_.device.type(), c10::EventFlag::BACKEND_DEFAULT)
          .record(recorder_.stream);
    }
    const std::size_t live = recorder_.live_bytes(), allocated = recorder_.allocated_bytes();
    // An op that has written and drawn nothing can be tried again once there is more room.
    if (is_see_through_ || facts_.writes || facts_.generator >= 0 || facts_.has(kCompiledGraph)) {
      redispatch();
    } else {
      const torch::jit::Stack before = stack_;
      for (bool is_done = false; !is_done;) {
        try {
          redispatch();
          is_done = true;
        } catch (const c10::OutOfMemoryError& error) {
          stack_ = before;
          if (recorder_.free_after_failure(cost_->growth)) continue;
          TORCH_CHECK_WITH(OutOfMemoryError, !job_->is_host_full, error.what_without_backtrace(),
                           " memstow cannot offload more, since main memory is full too.");
          throw;
        }
      }
    }
    if (start) {
      end.emplace(recorder_.device.type(), c10::EventFlag::BACKEND_DEFAULT)
          .record(recorder_.stream);
    }
    const Recorder::Lock lock(recorder_);
    // All that the op allocated bounds its peak. An op on lists frees as it goes, so it is exempt.
    const std::size_t kept = std::max(recorder_.live_bytes(), live) - live;
    const bool is_bounded = operands_.size() < 16 && !is_see_through_;
    cost_->growth = std::max(kept, is_bounded ? recorder_.allocated_bytes() - allocated : 0);
    if (call_) call_->growth = cost_->growth;
    if (start) cost_->is_timed = true, cost_->start = std::move(start), cost_->end = std::move(end);
  }

  void redispatch() {
    if (is_see_through_) return op_.redispatchBoxed(keys_after(keys_), &stack_);
    if (call_ && facts_.generator >= 0) {
      return call_and_note_draws(op_, keys_, stack_, recorder_.device, call_->draws);
    }
    if (call_ && facts_.has(kCompiledGraph)) {
      InsideGraph inside(recorder_.device, nullptr);
      op_.redispatchBoxed(keys_after(keys_), &stack_);
      call_->draws = std::move(inside.draws);
      if (!inside.can_run_again) call_ = nullptr, reason_ = Reason::kUnrecordable;
      return;
    }
    const c10::impl::ExcludeDispatchKeyGuard inner_ops(kKey);
    op_.redispatchBoxed(keys_after(keys_), &stack_);
  }

  void find_results() {
    c10::SmallVector<c10::StorageImpl*, 8> seen;
    for (const Operand& operand : operands_) seen.push_back(storage_of(operand.tensor));
    for_each_tensor(results(), [&](const at::Tensor& tensor, Position position) {
      if (!is_on_device(tensor) || !tensor.numel()) return;
      const auto found = std::find(seen.begin(), seen.end(), storage_of(tensor));
      // Beside other results, bytes are a workspace, which a kernel need not fill.
      const bool is_workspace = tensor.scalar_type() == at::kByte && position.index > 0;
      if (found != seen.end() || !fills_storage(tensor) || is_workspace) return;
      seen.push_back(storage_of(tensor));
      call_->results.push_back(position);
    });
  }

  void record() {
    const Recorder::Lock lock(recorder_);
    const tape::Place place = job_->place;
    std::vector<tape::Storage*> made;
    for (std::size_t index = 0; call_ && index < call_->results.size(); ++index) {
      const Position position = call_->results[index];
      const at::Tensor& tensor = tensor_at(results(), position);
      made.push_back(nullptr);
      // A kernel may hand out a tensor that it keeps for itself too.
      if (recorder_.find(storage_of(tensor)) || !storage_of(tensor)->resizable()) continue;
      TensorStorage& storage = recorder_.follow(tensor.storage(), Reason::kNondeterministic, place);
      storage.watch();
      if (!(failed_results_.value_or(0) & Trial::bit_of(position))) made.back() = &storage;
    }
    for_each_tensor(results(), [&](const at::Tensor& tensor, Position) {
      if (!is_on_device(tensor)) return;
      c10::StorageImpl* const impl = storage_of(tensor);
      const auto is_operand = [&](const Operand& each) { return storage_of(each.tensor) == impl; };
      if (std::any_of(operands_.begin(), operands_.end(), is_operand)) return;
      TensorStorage* const found = recorder_.find(impl);
      if (!found) {
        recorder_.follow(tensor.storage(), call_ ? Reason::kUnrecordable : reason_, place);
      } else if (is_see_through_ && !found->value->maker && !found->is_older) {
        found->value->reason = reason_;
      }
    });
    if (!call_) return;
    for (std::size_t index = 0; index < operands_.size(); ++index) {
      const Operand& operand = operands_[index];
      if (operand.use == Use::kRead) continue;
      tape::Value* const value = operand.has_recipe ? operand.storage->value : nullptr;
      const std::size_t bytes = storage_of(operand.tensor)->nbytes();
      const bool is_blank = operand.use == Use::kBlank;
      // The op may have resized what it was given to write to.
      if (is_blank)
        call_->operands[index] = {operand.position, Geometry(operand.tensor), operand.use, bytes};
      const bool is_whole =
          value && (is_blank ? fills_storage(operand.tensor) : bytes == value->bytes);
      const bool is_repeated = std::count(made.begin(), made.end(), operand.storage.get());
      made.push_back(is_whole && !is_repeated && !value->maker ? operand.storage.get() : nullptr);
      if (made.back()) value->bytes = bytes;
    }
    recorder_.tape.finish_op(std::exchange(recorded_, nullptr), call_, made, cost_->seconds, place);
  }

  Recorder& recorder_;
  const c10::OperatorHandle& op_;
  const OpFacts& facts_;
  const c10::DispatchKeySet keys_;
  torch::jit::Stack& stack_;
  // These are gone once the kernel has been called.
  const c10::ArrayRef<c10::IValue> arguments_;
  c10::SmallVector<Operand, 4> operands_;
  std::vector<c10::Storage> copies_;
  std::shared_ptr<Job> job_;
  std::shared_ptr<Cost> cost_;
  std::shared_ptr<Call> call_;
  tape::Op* recorded_ = nullptr;
  std::size_t kind_ = 0;
  // Empty until this kind of op has had its trial.
  std::optional<std::uint64_t> failed_results_;
  Reason reason_ = Reason::kNotWorthIt;
  bool is_recording_ = false, is_see_through_ = false;
};

}  // namespace

void handle_op(Recorder& recorder, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
               torch::jit::Stack& stack, c10::ArrayRef<c10::IValue> arguments) {
  Dispatch(recorder, op, keys, stack, arguments).run();
}

}  // namespace memstow::recorder
