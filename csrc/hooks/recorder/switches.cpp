#include "hooks/recorder/switches.h"

#include <ATen/Context.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>

// The headers of these take seconds to compile.
namespace at {
TORCH_API int get_num_threads();
TORCH_API void set_num_threads(int);
namespace autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType);
TORCH_API void set_autocast_dtype(DeviceType, ScalarType);
}  // namespace autocast
}  // namespace at

namespace memstow::recorder {
namespace {

struct Switch {
  std::int32_t (*read)(c10::Device);
  void (*write)(c10::Device, std::int32_t);
};

#define MEMSTOW_FLAG(getter, setter)                                          \
  Switch {                                                                    \
    [](c10::Device) -> std::int32_t { return at::globalContext().getter(); }, \
        [](c10::Device, std::int32_t on) { at::globalContext().setter(on); }  \
  }

#if MEMSTOW_TORCH < 210
const char* const kOps[] = {"matmul", "conv", "rnn"};
const char* const kPrecisions[] = {"none", "ieee", "tf32", "bf16"};
const char* backend_of(c10::Device device) { return device.is_cuda() ? "cuda" : "mkldnn"; }

template <int kOp>
constexpr Switch kPrecision{
    [](c10::Device device) {
      const std::string name = at::globalContext().float32Precision(backend_of(device), kOps[kOp]);
      return static_cast<std::int32_t>(std::find(kPrecisions, kPrecisions + 3, name) - kPrecisions);
    },
    [](c10::Device device, std::int32_t value) {
      at::globalContext().setFloat32Precision(backend_of(device), kOps[kOp], kPrecisions[value]);
    }};
#else
constexpr at::Float32Op kOps[] = {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN};
at::Float32Backend backend_of(c10::Device device) {
  return device.is_cuda() ? at::Float32Backend::CUDA : at::Float32Backend::MKLDNN;
}

template <int kOp>
constexpr Switch kPrecision{
    [](c10::Device device) {
      return static_cast<std::int32_t>(
          at::globalContext().float32Precision(backend_of(device), kOps[kOp]));
    },
    [](c10::Device device, std::int32_t value) {
      at::globalContext().setFloat32Precision(backend_of(device), kOps[kOp],
                                              static_cast<at::Float32Precision>(value));
    }};
#endif

const std::array<Switch, 14> kSwitches{
    MEMSTOW_FLAG(userEnabledMkldnn, setUserEnabledMkldnn),
    MEMSTOW_FLAG(deterministicMkldnn, setDeterministicMkldnn),
    MEMSTOW_FLAG(userEnabledNNPACK, setUserEnabledNNPACK),
    MEMSTOW_FLAG(userEnabledCuDNN, setUserEnabledCuDNN),
    MEMSTOW_FLAG(benchmarkCuDNN, setBenchmarkCuDNN),
    MEMSTOW_FLAG(deterministicCuDNN, setDeterministicCuDNN),
    kPrecision<0>,
    kPrecision<1>,
    kPrecision<2>,
    Switch{[](c10::Device) -> std::int32_t {
             const at::Context& context = at::globalContext();
             return context.deterministicAlgorithms() +
                    2 * context.deterministicAlgorithmsWarnOnly();
           },
           [](c10::Device, std::int32_t bits) {
             at::globalContext().setDeterministicAlgorithms(bits & 1, bits & 2);
           }},
    Switch{[](c10::Device device) { return device.is_cpu() ? at::get_num_threads() : 0; },
           [](c10::Device, std::int32_t count) { at::set_num_threads(count); }},
    Switch{[](c10::Device) {
             return static_cast<std::int32_t>(c10::get_default_dtype_as_scalartype());
           },
           [](c10::Device, std::int32_t type) {
             c10::set_default_dtype(c10::scalarTypeToTypeMeta(static_cast<c10::ScalarType>(type)));
           }},
    // A kernel may call other ops, which autocast and the grad mode then apply to.
    Switch{[](c10::Device device) {
             return static_cast<std::int32_t>(at::autocast::get_autocast_dtype(device.type()));
           },
           [](c10::Device device, std::int32_t type) {
             at::autocast::set_autocast_dtype(device.type(), static_cast<c10::ScalarType>(type));
           }},
    Switch{[](c10::Device) -> std::int32_t { return c10::GradMode::is_enabled(); },
           [](c10::Device, std::int32_t on) { c10::GradMode::set_enabled(on); }},
};

#undef MEMSTOW_FLAG

// A recomputed op must not reach autograd, the program's modes or the recorder.
c10::impl::LocalDispatchKeySet below_the_program(c10::impl::LocalDispatchKeySet keys) {
  keys.included_ = c10::default_included_set;
  keys.excluded_ = keys.excluded_ | c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                   c10::python_ks | c10::DispatchKeySet(c10::DispatchKey::Fake);
  return keys;
}

}  // namespace

Switches::Switches(c10::Device device)
    : device_(device), keys_(c10::impl::tls_local_dispatch_key_set()) {
  for (std::size_t index = 0; index < kSwitches.size(); ++index) {
    values_[index] = kSwitches[index].read(device);
  }
}

Switches::Guard::Guard(const Switches& wanted)
    : wanted_(wanted),
      earlier_(Switches(wanted.device_).values_),
      keys_(below_the_program(wanted.keys_)) {
  for (std::size_t index = 0; index < kSwitches.size(); ++index) {
    const std::int32_t value = wanted.values_[index];
    if (value != earlier_[index]) kSwitches[index].write(wanted.device_, value);
  }
}

Switches::Guard::~Guard() {
  for (std::size_t index = 0; index < kSwitches.size(); ++index) {
    const std::int32_t value = earlier_[index];
    if (value != wanted_.values_[index]) kSwitches[index].write(wanted_.device_, value);
  }
}

}  // namespace memstow::recorder
