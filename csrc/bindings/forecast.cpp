#include "forecast/forecast.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings/bindings.h"

namespace nb = nanobind;

namespace memstow {

void bind_forecast(nb::module_& module) {
  using namespace forecast;
  nb::class_<Paces>(module, "Paces");
  module.def("measure_paces", [](const std::vector<nb::bytes>& names) {
    std::vector<std::string> folders;
    for (const nb::bytes& name : names) folders.emplace_back(name.c_str());
    const nb::gil_scoped_release without_gil;
    return measure_paces(folders);
  });
  nb::class_<Outcome>(module, "ForecastOutcome")
      .def_ro("peak_bytes", &Outcome::peak_bytes)
      .def_ro("recomputing_seconds", &Outcome::recomputing_seconds)
      .def_ro("paging_seconds", &Outcome::paging_seconds)
      .def_ro("bytes_read", &Outcome::bytes_read)
      .def_ro("bytes_written", &Outcome::bytes_written)
      .def_ro("do_ops_fit", &Outcome::do_ops_fit);
  nb::class_<Program>(module, "LoggedProgram")
      .def("__init__",
           [](Program* self, const nb::bytes& log) {
             std::vector<MemstowEvent> events(log.size() / sizeof(MemstowEvent));
             std::copy_n(log.c_str(), events.size() * sizeof(MemstowEvent),
                         reinterpret_cast<char*>(events.data()));
             new (self) Program(events);
           })
      .def_ro("steps", &Program::steps)
      .def_ro("has_updates", &Program::has_updates)
      .def_ro("seconds", &Program::seconds)
      .def_ro("peak_bytes", &Program::peak_bytes)
      .def_ro("unseen_bytes", &Program::unseen_bytes)
      .def("run", &run, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace memstow
