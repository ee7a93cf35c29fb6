#pragma once

#include <nanobind/nanobind.h>

namespace memstow {

void bind_heap(nanobind::module_& module);
void bind_planning(nanobind::module_& module);
void bind_step(nanobind::module_& module);

}  // namespace memstow
