#include "hooks/recorder/call.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include "hooks/recorder/paging.h"
#include "hooks/recorder/recorder.h"

namespace memstow::recorder {
namespace {

thread_local bool holds_generator_lock = false;
thread_local InsideGraph* innermost_graph = nullptr;

c10::IValue& generator_in(torch::jit::Stack& stack, const c10::OperatorHandle& op) {
  const OpFacts& facts = facts_of(op);
  return stack[stack.size() - facts.access.size() + facts.generator];
}

c10::impl::LocalDispatchKeySet with_recorder() {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.included_ = keys.included_.add(kKey);
  keys.excluded_ = keys.excluded_.remove(kKey);
  return keys;
}

}  // namespace

const at::Tensor& tensor_at(c10::ArrayRef<c10::IValue> values, Position position) {
  const c10::IValue& value = values[position.index];
  return position.item < 0 ? value.toTensor() : value.toListRef()[position.item].toTensor();
}

torch::jit::Stack Call::run(c10::ArrayRef<c10::Storage> inputs,
                            std::vector<c10::Storage>& written) const {
  const Switches::Guard guard(switches);
  torch::jit::Stack stack = arguments;
  const c10::Storage* input = inputs.begin();
  for (const Operand& operand : operands) {
    c10::Storage storage =
        operand.use == Operand::kBlank ? new_storage(device, operand.blank_bytes) : *input++;
    if (operand.use != Operand::kRead) written.push_back(storage);
    at::Tensor tensor = operand.geometry.over(std::move(storage));
    const auto [index, item] = operand.position;
    if (item < 0) {
      stack[index] = std::move(tensor);
    } else {
      if (stack[index].is(arguments[index])) stack[index] = stack[index].toList().copy();
      stack[index].toList().set(item, std::move(tensor));
    }
  }
  Recorder& recorder = *Recorder::find(device);
  const paging::Operands fetched(device.is_cpu() && paging::is_on(), recorder, facts_of(op), stack);
  run_with_own_draws(stack, std::nullopt);
  return stack;
}

void Call::run_with_own_draws(torch::jit::Stack& stack,
                              std::optional<c10::DispatchKeySet> keys) const {
  const c10::impl::ExcludeDispatchKeyGuard inner_ops(kKey);
  const OpFacts& facts = facts_of(op);
  std::optional<InsideGraph> inside;
  if (facts.has(kCompiledGraph)) {
    inside.emplace(device, &draws);
  } else if (facts.generator >= 0) {
    generator_in(stack, op) = draws[0].clone();
  }
  keys ? op.redispatchBoxed(keys_after(*keys), &stack) : op.callBoxed(stack);
}

void call_and_note_draws(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         torch::jit::Stack& stack, c10::Device device, Draws& draws) {
  const c10::impl::ExcludeDispatchKeyGuard inner_ops(kKey);
  c10::IValue& argument = generator_in(stack, op);
  const bool is_given = argument.isGenerator() && argument.toGenerator().defined();
  at::Generator shared =
      is_given ? argument.toGenerator() : at::globalContext().defaultGenerator(device);
  const std::lock_guard lock(shared.mutex());
  holds_generator_lock = true;
  const auto done = c10::make_scope_exit([] { holds_generator_lock = false; });
  draws.push_back(shared.clone());
  const at::Generator own = shared.clone();
  argument = own;
  op.redispatchBoxed(keys_after(keys), &stack);
  shared.set_state(own.get_state());
}

bool is_drawing() { return holds_generator_lock; }

InsideGraph::InsideGraph(c10::Device device, const Draws* earlier)
    : device_(device),
      earlier_(earlier),
      outer_(std::exchange(innermost_graph, this)),
      keys_(with_recorder()) {}

InsideGraph::~InsideGraph() { innermost_graph = outer_; }

InsideGraph* InsideGraph::current() { return innermost_graph; }

void InsideGraph::call(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack& stack) {
  const OpFacts& facts = facts_of(op);
  const auto arguments = torch::jit::last(stack, op.schema().arguments().size());
  const bool is_random = facts.is_known && facts.draws(arguments);
  can_run_again &= facts.is_known ? !facts.has(kNeverAgain) && !facts.has(kWritesStatistics) &&
                                        !facts.is_nondeterministic(arguments, device_)
                                  : op.schema().name().rfind("inductor::", 0) == 0;
  const std::size_t count = draws.size();
  if (facts.generator < 0) {
    op.redispatchBoxed(keys_after(keys), &stack);
    // A random op that calls no other has drawn from a generator that nobody can replace.
    can_run_again &= !is_random || draws.size() > count;
  } else if (earlier_) {
    const c10::impl::ExcludeDispatchKeyGuard inner_ops(kKey);
    generator_in(stack, op) = draws.emplace_back(earlier_->at(count).clone());
    op.redispatchBoxed(keys_after(keys), &stack);
  } else {
    call_and_note_draws(op, keys, stack, device_, draws);
  }
}

}  // namespace memstow::recorder
