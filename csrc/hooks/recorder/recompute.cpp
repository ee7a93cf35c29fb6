// Runs the tape's plan for a dropped storage, and checks every byte that comes back.
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "hooks/recorder/call.h"
#include "hooks/recorder/recorder.h"

namespace memstow::recorder {
namespace {

// Runs on the tape's stream, and at its end lets the caller's stream wait for that.
class OnStream {
 public:
  explicit OnStream(c10::Stream stream) {
    if (!stream.device().is_cpu()) guard_.emplace(stream);
  }
  ~OnStream() {
    if (!guard_ || guard_->original_stream() == guard_->current_stream()) return;
    c10::Event event(guard_->current_device().type());
    event.record(guard_->current_stream());
    if (guard_->original_device() == guard_->current_device())
      event.block(guard_->original_stream());
  }

 private:
  std::optional<c10::StreamGuard> guard_;
};

// The storages for a step's operands. One that the op writes to is copied, unless it is a temporary
// that nothing else will read.
std::vector<c10::Storage> take_inputs(const tape::Plan::Step& step, const Call& call,
                                      tape::Plan& plan, std::vector<c10::Storage>& bytes) {
  std::vector<c10::Storage> inputs;
  for (const std::size_t variable : step.inputs) {
    inputs.push_back(bytes[variable]);
    --plan.variables[variable].uses;
  }
  std::size_t index = 0;
  for (const Call::Operand& operand : call.operands) {
    if (operand.use == Call::Operand::kBlank) continue;
    const std::size_t variable = step.inputs[index];
    const bool is_spent = !plan.variables[variable].storage && !plan.variables[variable].uses;
    if (operand.use == Call::Operand::kWritten && !is_spent &&
        inputs[index].is_alias_of(bytes[variable])) {
      const c10::Storage copy = copy_of(bytes[variable]);
      for (std::size_t other = 0; other < inputs.size(); ++other) {
        if (step.inputs[other] == variable) inputs[other] = copy;
      }
    }
    ++index;
  }
  for (const std::size_t variable : step.inputs) {
    if (!plan.variables[variable].uses) bytes[variable] = {};
  }
  return inputs;
}

std::vector<c10::Storage> run_step(Recorder& recorder, const Job& job, const Call& call,
                                   const std::vector<c10::Storage>& originals) {
  std::optional<DevicePager::Running> on_device;
  if (!recorder.device.is_cpu() && job.is_paged) {
    std::vector<DevicePager::Operand> operands;
    for (const c10::Storage& each : originals) operands.push_back({each, false});
    std::size_t index = 0;
    for (const Call::Operand& each : call.operands) {
      if (each.use != Call::Operand::kBlank)
        operands[index++].is_written = each.use != Call::Operand::kRead;
    }
    on_device.emplace(recorder, std::move(operands), DevicePager::Running::Facts{call.growth});
  } else if (!recorder.device.is_cpu()) {
    recorder.make_room(call.growth);
  }
  // A kernel that asks for a pointer to write through, only to read, must not set off the barrier.
  std::vector<c10::Storage> inputs;
  for (const c10::Storage& each : originals) {
    const auto same =
        std::find_if(originals.begin(), originals.end(),
                     [&](const c10::Storage& other) { return other.is_alias_of(each); });
    const auto first = static_cast<std::size_t>(same - originals.begin());
    const c10::StorageImpl& impl = *each.unsafeGetStorageImpl();
    const Recorder::Lock lock(recorder);
    inputs.push_back(first < inputs.size()                        ? inputs[first]
                     : recorder.find(each.unsafeGetStorageImpl()) ? storage_over(impl)
                                                                  : each);
  }
  std::vector<c10::Storage> written, results;
  const torch::jit::Stack returned = call.run(inputs, written);
  for (const Position position : call.results) {
    results.push_back(tensor_at(returned, position).storage());
  }
  results.insert(results.end(), written.begin(), written.end());
  return results;
}

}  // namespace

void Recorder::recompute(const std::shared_ptr<TensorStorage>& wanted, Job& job) {
  const double start = seconds_now(), start_on_room = seconds_making_room();
  std::optional<tape::Plan> plan;
  std::vector<c10::Storage> bytes;
  {
    const Lock lock(*this);
    if (!wanted->is_dropped) return;
    if (!(plan = tape.plan(*wanted))) fail(job, kLost, nullptr);
    for (const tape::Plan::Variable& variable : plan->variables) {
      bytes.emplace_back();
      if (!variable.is_given) continue;
      const c10::Storage storage = static_cast<TensorStorage&>(*variable.storage).lock();
      // Another stream may have made it, and would reuse it as soon as the tape lets go.
      if (!device.is_cpu() && !variable.storage->value->maker &&
          !variable.storage->is_offloaded()) {
        c10::impl::VirtualGuardImpl(device.type())
            .recordDataPtrOnStream(storage.data_ptr(), stream);
      }
      bytes.back() = storage;
      // A borrowed weight may not have been gathered again.
      if (bytes.back().nbytes() < variable.bytes) fail(job, kDiffers, &*plan);
    }
  }
  const OnStream on_stream(stream);
  double op_seconds = 0;
  for (const tape::Plan::Step& step : plan->steps) {
    const auto& call = *static_cast<const Call*>(step.call.get());
    std::vector<c10::Storage> results;
    try {
      results = run_step(*this, job, call, take_inputs(step, call, *plan, bytes));
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error&) {
      // It ran before, so its inputs must have changed.
      fail(job, kDiffers, &*plan);
    }
    for (std::size_t index = 0; index < step.results.size(); ++index) {
      const std::size_t number = step.results[index];
      if (number == tape::Plan::kUnused) continue;
      const tape::Plan::Variable& variable = plan->variables[number];
      c10::Storage result = std::move(results[index]);
      // Later ops would read and write past its end.
      if (result.nbytes() != variable.bytes) fail(job, kDiffers, &*plan);
      if (auto* const home = static_cast<TensorStorage*>(variable.storage.get())) {
        const Checksum checksum(result);
        const Lock lock(*this);
        if (c10::Storage storage = home->is_dropped ? home->lock() : c10::Storage()) {
          if (!device.is_cpu()) {
            checksum.note_difference(home->checksum, has_differed_);
          } else if (!(checksum == home->checksum)) {
            fail(job, kDiffers, &*plan);
          }
          storage.set_data_ptr_noswap(std::move(result.mutable_data_ptr()));
          home->checksum = {};
          tape.note_restored(*home);
          result = std::move(storage);
        }
        release_later(variable.uses ? c10::Storage() : std::move(result));
      }
      if (variable.uses) bytes[number] = std::move(result);
    }
    const Lock lock(*this);
    std::uint32_t& times = job.recomputed[step.place];
    times = std::max(times, step.times_recomputed);
    note_recomputed(job, step.seconds);
    op_seconds += step.seconds;
    if (!device.is_cpu()) unchecked_modules_.insert(module_of(step.place));
  }
  const double own_seconds = seconds_now() - start - (seconds_making_room() - start_on_room);
  job.extra_seconds += std::max(own_seconds, device.is_cpu() ? 0 : op_seconds);
}

void Recorder::finish_checks(Job& job) {
  at::Tensor flag;
  std::set<std::int32_t> modules;
  {
    const Lock lock(*this);
    if (!has_differed_.defined()) return;
    flag = std::exchange(has_differed_, {});
    modules.swap(unchecked_modules_);
  }
  const OwnOps own;
  const OnStream on_stream(stream);
  if (!flag.item<bool>()) return;
  const Lock lock(*this);
  job.fault = kDiffers;
  job.distrusted.merge(modules);
}

void Recorder::fail(Job& job, Fault fault, const tape::Plan* plan) {
  const Lock lock(*this);
  job.fault = fault;
  for (std::size_t index = 0; plan && index < plan->steps.size(); ++index) {
    job.distrusted.insert(module_of(plan->steps[index].place));
  }
  TORCH_CHECK(false, "memstow could not recompute a saved tensor");
}

}  // namespace memstow::recorder
