#include <nanobind/nanobind.h>

#include "bindings/bindings.h"

namespace {

PyObject* errors = nullptr;  // never released: an error may be raised while Python exits

}  // namespace

void memstow::set_error(const char* class_name, const char* message) noexcept {
  const nanobind::object type = nanobind::steal(PyObject_GetAttrString(errors, class_name));
  if (type) PyErr_SetString(type.ptr(), message);
}

NB_MODULE(_core, module) {
  // A step may well be alive at exit, as in a worker process, and that is no fault.
  nanobind::set_leak_warnings(false);
  errors = nanobind::module_::import_("memstow._errors").release().ptr();
  memstow::bind_views(module);
  memstow::bind_manager(module);
  memstow::bind_hooks(module);
  memstow::bind_libraries(module);
  memstow::bind_paging(module);
  memstow::bind_forecast(module);
  memstow::bind_planning(module);
  memstow::bind_step(module);
}
