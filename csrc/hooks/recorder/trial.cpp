#include "hooks/recorder/trial.h"

#include <c10/util/hash.h>

namespace memstow::recorder {
namespace {

// What ops write unannounced is small state, such as running statistics.
constexpr std::size_t kMostCheckedBytes = 1 << 20;

}  // namespace

int& garbage_byte() {
  thread_local int byte = -1;
  return byte;
}

std::size_t Trial::kind_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  auto kind = reinterpret_cast<std::size_t>(&op.schema());
  for_each_tensor(arguments, [&](const at::Tensor& tensor, Position position) {
    if (!is_plain(tensor)) return;
    const auto type = static_cast<std::size_t>(tensor.scalar_type());
    if (position.item <= 0) kind = c10::hash_combine(kind, type + 256 * tensor.dim());
  });
  for (const c10::IValue& argument : arguments) {
    kind = c10::hash_combine(kind, argument.isBool() ? argument.toBool() : 2 + argument.isNone());
  }
  // A compiled graph is named by its first argument.
  return facts_of(op).has(kCompiledGraph) ? c10::hash_combine(kind, arguments[0].toInt()) : kind;
}

Trial::Trial(c10::ArrayRef<c10::IValue> arguments, std::vector<c10::Storage> inputs)
    : arguments_(arguments.vec()), inputs_(std::move(inputs)), before_(checksums_of_inputs()) {
  garbage_byte() = 0x5a;
}

std::vector<Checksum> Trial::checksums_of_inputs() const {
  std::vector<Checksum> checksums;
  for (const c10::Storage& input : inputs_) {
    if (input.nbytes() <= kMostCheckedBytes) checksums.emplace_back(input);
  }
  return checksums;
}

std::uint64_t Trial::run_again(const Call& call, c10::DispatchKeySet keys,
                               torch::jit::Stack& stack) {
  if (!(checksums_of_inputs() == before_)) return kAllFail;
  const std::size_t count = call.op.schema().returns().size();
  std::vector<Checksum> first;
  for (const Position position : call.results) {
    first.emplace_back(tensor_at(torch::jit::last(stack, count), position).storage());
  }
  torch::jit::drop(stack, count);
  garbage_byte() = 0xa5;
  torch::jit::Stack results = std::move(arguments_);
  call.run_with_own_draws(results, keys);
  std::uint64_t failed = 0;
  for (std::size_t index = 0; index < first.size(); ++index) {
    const Position position = call.results[index];
    const bool is_same = Checksum(tensor_at(results, position).storage()) == first[index];
    if (!is_same) failed |= bit_of(position);
  }
  for (c10::IValue& result : results) stack.push_back(std::move(result));
  return failed;
}

}  // namespace memstow::recorder
