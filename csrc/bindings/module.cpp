#include <nanobind/nanobind.h>

#include "bindings/bindings.h"

NB_MODULE(_core, module) {
  memstow::bind_heap(module);
  memstow::bind_planning(module);
  memstow::bind_step(module);
}
