#include <nanobind/nanobind.h>

#include "bindings/bindings.h"

NB_MODULE(_core, module) {
  // A step may well be alive at exit, as in a worker process, and that is no fault.
  nanobind::set_leak_warnings(false);
  memstow::bind_heap(module);
  memstow::bind_planning(module);
  memstow::bind_step(module);
}
