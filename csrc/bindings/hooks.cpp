#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "bindings/bindings.h"
#include "hooks/cuda_hooks.h"
#include "hooks/host_hooks.h"

namespace nb = nanobind;

namespace memstow {
namespace {

// Whether Python knows the calling thread, which it does not for OpenMP's workers. This needs no
// GIL.
bool is_python_thread() { return PyGILState_GetThisThreadState() != nullptr; }

// A Meter measurement, as a Python context manager.
struct Measurement {
  Measurement(DeviceAllocator& allocator, std::optional<std::size_t> cap_bytes, bool is_private)
      : meter(allocator.meter()),
        options{cap_bytes.value_or(kUnlimited), is_private, is_python_thread} {}

  Meter& meter;
  Meter::Options options;
  Meter::Id id = 0;
  Meter::Reading reading;
};

// Calls NumPy's PyDataMem_SetHandler through its C API table, and returns the previous handler.
nb::object set_numpy_handler(const nb::capsule& functions, const nb::capsule& handler) {
  constexpr std::size_t kSlot = 304;
  using Setter = PyObject* (*)(PyObject*);
  PyObject* const previous = static_cast<Setter*>(functions.data())[kSlot](handler.ptr());
  if (!previous) throw nb::python_error();
  return nb::steal(previous);
}

// Replaces a ContextVar's default value. Python has no call for this, so the field is written
// directly. Returns false if the field does not hold `old_default`.
bool replace_default(nb::handle variable, nb::handle old_default, nb::handle new_default) {
  if (!PyContextVar_CheckExact(variable.ptr())) return false;
  // The name, and then the default, come straight after the header.
  auto* const fields = reinterpret_cast<PyObject**>(variable.ptr() + 1);
  if (fields[1] != old_default.ptr()) return false;
  // The old default keeps its reference, since NumPy's own pointer to it may be borrowed.
  fields[1] = new_default.inc_ref().ptr();
  return true;
}

}  // namespace

void bind_hooks(nb::module_& module) {
  module.def("route", route);
  module.def("hook_api_address",
             [] { return reinterpret_cast<std::uintptr_t>(&torch_hook_api()); });
  module.def("route_torch_cuda", route_torch_cuda);
  module.def("cuda_hook_api_address",
             [] { return reinterpret_cast<std::uintptr_t>(&torch_cuda_hook_api()); });
  module.def("numpy_handler", [] { return nb::capsule(&numpy_handler(), "mem_handler"); });
  module.def("set_numpy_handler", set_numpy_handler);
  module.def("replace_default", replace_default);
  module.def("take_last_error", take_last_error);
  // This is in C++ so that a KeyboardInterrupt cannot skip __exit__ and leave a cap in place.
  nb::class_<Measurement>(module, "Measurement")
      .def(nb::init<DeviceAllocator&, std::optional<std::size_t>, bool>(),
           nb::arg("device_allocator"), nb::arg("cap_bytes").none(), nb::arg("is_private"))
      .def("__enter__", [](Measurement& self) { self.id = self.meter.start(self.options); })
      .def("__exit__", [](Measurement& self, nb::args) { self.reading = self.meter.stop(self.id); })
      .def_prop_ro("peak_bytes", [](const Measurement& self) { return self.reading.peak_bytes; })
      .def_prop_ro("wanted_bytes",
                   [](const Measurement& self) { return self.reading.wanted_bytes; });
}

}  // namespace memstow
