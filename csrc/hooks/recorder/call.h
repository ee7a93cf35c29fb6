#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "hooks/recorder/op_facts.h"
#include "hooks/recorder/switches.h"
#include "hooks/recorder/tensors.h"

namespace memstow::recorder {

// Where a tensor is among an op's arguments or results.
struct Position {
  std::uint32_t index;
  // Its place in a list, or -1.
  std::int32_t item;
};

template <typename Visit>
void for_each_tensor(c10::ArrayRef<c10::IValue> values, Visit visit) {
  for (std::uint32_t index = 0; index < values.size(); ++index) {
    const c10::IValue& value = values[index];
    if (value.isTensor()) {
      if (value.toTensor().defined()) visit(value.toTensor(), Position{index, -1});
    } else if (value.isList()) {
      std::int32_t item = 0;
      for (const c10::IValue& each : value.toListRef()) {
        if (each.isTensor() && each.toTensor().defined())
          visit(each.toTensor(), Position{index, item});
        ++item;
      }
    }
  }
}

// The states of the generators that an op drew from, in order.
using Draws = std::vector<at::Generator>;

// One call of an op, without its tensors' bytes.
struct Call {
  struct Operand {
    Position position;
    Geometry geometry;
    // A blank operand is overwritten whole, so its earlier bytes do not matter.
    enum Use : std::uint8_t { kRead, kWritten, kBlank } use;
    std::size_t blank_bytes = 0;
  };

  Call(const c10::OperatorHandle& handle, c10::Device on) : op(handle), device(on), switches(on) {}

  // `inputs` has a storage for each operand that is not blank. Returns the op's own results, and
  // leaves in `written` the storages of the operands that it wrote to.
  torch::jit::Stack run(c10::ArrayRef<c10::Storage> inputs,
                        std::vector<c10::Storage>& written) const;
  // Runs the op on these arguments, with private copies of the generators that it drew from.
  // `keys` are those of a dispatch that is under way.
  void run_with_own_draws(torch::jit::Stack& stack, std::optional<c10::DispatchKeySet> keys) const;

  c10::OperatorHandle op;
  c10::Device device;
  Switches switches;
  torch::jit::Stack arguments;
  std::vector<Operand> operands;
  // The results that the tape knows. The written operands follow them.
  c10::SmallVector<Position, 2> results;
  Draws draws;
  std::size_t growth = 0;
};

const at::Tensor& tensor_at(c10::ArrayRef<c10::IValue> values, Position position);

// Runs an op that takes a generator, and notes the generator's state. The op draws from a copy,
// under the lock of the shared one, so that no other thread can draw in between.
void call_and_note_draws(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         torch::jit::Stack& stack, c10::Device device, Draws& draws);
// Whether this thread holds a generator's lock, and so must not wait for Python's.
bool is_drawing();

// Follows the ops that a compiled graph calls, for the sake of their generators.
class InsideGraph {
 public:
  // With `earlier`, the ops draw what they drew then.
  InsideGraph(c10::Device device, const Draws* earlier);
  InsideGraph(const InsideGraph&) = delete;
  ~InsideGraph();

  static InsideGraph* current();
  void call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack);

  Draws draws;
  bool can_run_again = true;

 private:
  const c10::Device device_;
  const Draws* const earlier_;
  InsideGraph* const outer_;
  const c10::impl::ForceDispatchKeyGuard keys_;
};

inline c10::DispatchKeySet keys_after(c10::DispatchKeySet keys) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey);
}

}  // namespace memstow::recorder
