// Finds what an op took when it last ran with the same shapes, or else guesses.
#include <c10/util/hash.h>

#include "hooks/recorder/call.h"
#include "hooks/recorder/recorder.h"

namespace memstow::recorder {

constexpr std::size_t kMostCosts = 1 << 16;

std::shared_ptr<Cost> Recorder::cost_of(const c10::OperatorHandle& op,
                                        c10::ArrayRef<c10::IValue> arguments, std::size_t kind) {
  std::size_t shapes = kind;
  std::size_t bytes = 0;
  for_each_tensor(arguments, [&](const at::Tensor& tensor, Position) {
    if (!is_plain(tensor)) return;
    for (const std::int64_t size : tensor.sizes()) shapes = c10::hash_combine(shapes, size);
    shapes = c10::hash_combine(shapes, tensor.is_contiguous());
    bytes += tensor.nbytes();
  });
  for (const c10::IValue& argument : arguments) {
    if (argument.isInt()) shapes = c10::hash_combine(shapes, argument.toInt());
    if (!argument.isList()) continue;
    for (const c10::IValue& each : argument.toListRef()) {
      if (each.isInt()) shapes = c10::hash_combine(shapes, each.toInt());
    }
  }
  if (costs.size() > kMostCosts) costs.clear();
  std::shared_ptr<Cost>& cost = costs[shapes];
  if (!cost) {
    cost = std::make_shared<Cost>();
    if (!device.is_cpu()) {
      cost->growth = guess_growth(op, arguments);
      // Until it has been timed, an op that is not pointwise is taken to be a product.
      const double seconds_per_byte = op.hasTag(at::Tag::pointwise) ? 1e-12 : 1e-11;
      cost->seconds = 5e-6 + static_cast<double>(bytes + cost->growth) * seconds_per_byte;
    }
  } else if (cost->end && !DevicePager::captures && cost->end->query()) {
    cost->seconds = std::max(5e-6, cost->start->elapsedTime(*cost->end) / 1000);
    cost->start.reset(), cost->end.reset();
  }
  return cost;
}

}  // namespace memstow::recorder
