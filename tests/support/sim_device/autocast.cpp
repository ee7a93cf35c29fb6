// Autocast for the commonest ops, each with the rule that it has on CUDA.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "timeline.h"

namespace at::autocast {
// From ATen/autocast_mode.h, which brings in every op's header.
at::ScalarType get_autocast_dtype(at::DeviceType device_type);
Tensor cached_cast(at::ScalarType to_type, const Tensor& arg, c10::DeviceType device_type);
}  // namespace at::autocast

namespace sim {
namespace {

constexpr auto kAutocast = c10::DispatchKey::AutocastPrivateUse1;

template <bool kNarrows>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard guard(kAutocast);
  const at::ScalarType type = kNarrows ? at::autocast::get_autocast_dtype(kType) : at::kFloat;
  for (auto each = stack->end() - op.schema().arguments().size(); each != stack->end(); ++each) {
    if (each->isTensor() && each->toTensor().defined()) {
      *each = at::autocast::cached_cast(type, each->toTensor(), kType);
    }
  }
  op.callBoxed(stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  for (const char* name : {"linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "conv1d", "conv2d",
                           "conv3d", "scaled_dot_product_attention"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&cast_and_call<true>>());
  }
  for (const char* name : {"layer_norm", "group_norm", "softmax.int", "log_softmax.int", "nll_loss",
                           "mse_loss", "exp", "log", "rsqrt", "pow.Tensor_Scalar", "sum"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&cast_and_call<false>>());
  }
}

}  // namespace sim
