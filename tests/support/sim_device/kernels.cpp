// Gives the device a kernel for every op that the CPU has one for.
#include <ATen/EmptyTensor.h>
#include <ATen/native/DispatchStub.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

#include "allocators.h"
#include "host_call.h"

namespace at::native {
// From ATen/native/transformers/attention.h, which takes seconds to compile.
using fused_sdp_choice_fn = int64_t (*)(const Tensor&, const Tensor&, const Tensor&,
                                        const std::optional<Tensor>&, double, bool,
                                        std::optional<double>, bool);
DECLARE_DISPATCH(fused_sdp_choice_fn, _fused_sdp_choice_stub)
}  // namespace at::native

namespace sim {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, device_allocator(), kKeys, c10::dtype_or_default(dtype),
                                   format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, device_allocator(), kKeys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor copy_from(const at::Tensor& source, const at::Tensor& destination, bool non_blocking) {
  Timeline& timeline = Timeline::get();
  const bool is_inward = source.is_cpu(), is_outward = destination.is_cpu();
  const c10::Stream stream = current_stream((is_inward ? destination : source).device().index());
  const Range from = range_of(source), to = range_to_write(destination);
  if (is_inward) timeline.count(&Counters::bytes_to_device, destination.nbytes());
  if (is_outward) timeline.count(&Counters::bytes_to_host, destination.nbytes());
  const bool is_pinned =
      (is_inward || is_outward) && timeline.is_pinned((is_inward ? from : to).begin);
  const bool has_same_bytes =
      source.dtype() == destination.dtype() && source.sizes() == destination.sizes() &&
      source.strides() == destination.strides() && source.is_non_overlapping_and_dense() &&
      source.is_conj() == destination.is_conj() && source.is_neg() == destination.is_neg();
  if (non_blocking && is_pinned && has_same_bytes) {
    timeline.copy_later(stream, to.begin, from.begin, from.size);
    return destination;
  }
  // A copy between two devices waits for the work of both, and both wait for it.
  const c10::Stream peer = is_outward ? stream : current_stream(destination.device().index());
  timeline.wait(stream, timeline.record(peer));
  timeline.launch(stream, {{from, false}, {to, true}}, "a copy");
  timeline.wait(peer, timeline.record(stream));
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    host_alias(destination).copy_(host_alias(source));
  }
  if (is_outward || (is_inward && !non_blocking)) timeline.wait_on_host(timeline.record(stream));
  return destination;
}

// As on a GPU, this op takes no generator and draws from the device's own.
std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& input, double chance,
                                           std::optional<bool> train) {
  const double kept = train.value_or(true) ? 1 - chance : 1;
  const at::Tensor mask = at::empty_like(input, input.options().dtype(at::kBool)).bernoulli_(kept);
  return {input.mul(mask).mul_(kept == 0 ? 0 : 1 / kept), mask};
}

// A GPU can count integers, which the CPU's kernel refuses.
at::Tensor histogram(const at::Tensor& input, int64_t bins, const at::Scalar& least,
                     const at::Scalar& most) {
  Timeline::get().launch(current_stream(input.device().index()), {{range_of(input), false}},
                         "aten::histc");
  const at::Tensor counts = host_alias(input).to(at::kDouble).histc(bins, least, most);
  return counts.to(input.options(), /*non_blocking=*/true);
}

void record_stream(at::Tensor& tensor, at::Stream stream) {
  c10::impl::VirtualGuardImpl(kType).recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

// The CPU's kernels for views only look at shapes, so they serve any device.
void call_as_it_is(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

at::Tensor& set_to_nothing(at::Tensor& tensor) {
  return tensor.set_(tensor.new_empty({0}).storage(), 0, {0}, {});
}

bool only_reads_shapes(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* alias =
      schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return (alias && !alias->isWrite()) || schema.name() == "aten::set_" ||
         schema.name() == "aten::is_set_to";
}

int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double chance, bool is_causal,
                         std::optional<double> scale, bool has_groups) {
  const auto on_host = mask && mask->defined() ? std::optional(host_alias(*mask)) : std::nullopt;
  if (on_host && mask->requires_grad()) on_host->set_requires_grad(true);
  return at::_fused_sdp_choice(host_alias(query), host_alias(key), host_alias(value), on_host,
                               chance, is_causal, scale, has_groups);
}

}  // namespace

extern "C" void sim_register_kernels() {
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1,
                                      __FILE__, __LINE__);
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("_copy_from", &copy_from);
  library.impl("native_dropout", &dropout);
  library.impl("histc", &histogram);
  library.impl("record_stream", &record_stream);
  library.impl("set_", &set_to_nothing);
  // As with CUDA, `Module.to` then keeps each parameter's object, and tied weights stay tied.
  library.impl("_has_compatible_shallow_copy_type", [](const at::Tensor& a, const at::Tensor& b) {
    return a.layout() == b.layout() && !a.is_meta() && !b.is_meta();
  });
  // These choose their algorithm by the device, above the CPU's kernels.
  const std::set<std::string> convolutions = {"aten::convolution", "aten::_convolution",
                                              "aten::convolution_backward"};
  // A fallback would lose to an op's composite kernel, whose bits differ from those of the CPU's.
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten") continue;
    const bool is_convolution = convolutions.contains(name.name) && name.overload_name.empty();
    if (op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1) ||
        !(is_convolution || op->hasKernelForDispatchKey(c10::DispatchKey::CPU))) {
      continue;
    }
    library.impl(c10::toString(name).c_str(),
                 only_reads_shapes(op->schema())
                     ? torch::CppFunction::makeFromBoxedFunction<&call_as_it_is>()
                     : torch::CppFunction::makeFromBoxedFunction<&call_on_host>());
  }
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);
}

}  // namespace sim
