#pragma once

#include <nanobind/nanobind.h>

namespace memstow {

// Sets one of the errors of memstow._errors, without throwing.
void set_error(const char* class_name, const char* message) noexcept;

void bind_forecast(nanobind::module_& module);
void bind_hooks(nanobind::module_& module);
void bind_libraries(nanobind::module_& module);
void bind_manager(nanobind::module_& module);
void bind_paging(nanobind::module_& module);
void bind_planning(nanobind::module_& module);
void bind_step(nanobind::module_& module);
void bind_views(nanobind::module_& module);

}  // namespace memstow
