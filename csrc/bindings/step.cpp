#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "bindings/python_origin.h"
#include "hooks/host_hooks.h"

namespace nb = nanobind;

namespace memstow {
namespace {

using step::State;
using step::Step;

struct StepHandle {
  std::shared_ptr<Step> step = std::make_shared<Step>();
};

using BlockRow = std::tuple<std::size_t, std::uint64_t, std::uint64_t, std::string>;

auto counters(const StepHandle& handle) {
  const Step& step = *handle.step;
  std::size_t lower_bound = 0;
  for (const step::Plan& plan : step.plans()) lower_bound = std::max(lower_bound, plan.lower_bound);
  const step::Plan* largest = step.largest_plan();
  return std::tuple(step.calls(), step.plans().size(), largest ? largest->height : 0, lower_bound,
                    step.state(), step.hit_rate());
}

std::vector<BlockRow> temporaries(const StepHandle& handle) {
  std::vector<BlockRow> rows;
  const step::Plan* plan = handle.step->largest_plan();
  for (std::size_t i = 0; plan && i < plan->slots.size(); ++i) {
    const step::Block& slot = plan->slots[i];
    if (!slot.is_temporary()) continue;
    rows.emplace_back(slot.size, i, slot.death, host_depot().stepper().origin(slot.origin));
  }
  return rows;
}

auto finish_history() {
  const step::History::Summary summary = host_depot().history().finish();
  std::vector<BlockRow> blocks;
  for (const auto& [size, lower, upper, origin] : summary.blocks) {
    blocks.emplace_back(size, lower, upper, summary.origins[origin]);
  }
  std::vector<std::tuple<double, std::size_t, std::size_t, std::size_t>> samples;
  for (const auto& [seconds, live, reserved, resident] : summary.samples) {
    samples.emplace_back(seconds, live, reserved, resident);
  }
  return std::tuple(blocks, summary.is_whole, samples);
}

}  // namespace

// The GIL is what keeps uses of one Step from overlapping.
void bind_step(nb::module_& module) {
  nb::enum_<State>(module, "StepState")
      .value("NEW", State::kNew)
      .value("REPLAYING", State::kReplaying)
      .value("PLANNED", State::kPlanned)
      .value("NOTHING_TO_PLAN", State::kNothingToPlan)
      .value("OBSTRUCTED", State::kObstructed)
      .value("OUT_OF_TIME", State::kOutOfTime)
      .value("RESTING", State::kResting)
      .value("TOO_LONG", State::kTooLong)
      .value("FAILED", State::kFailed)
      .value("JOINED", State::kJoined)
      .value("INTERRUPTED", State::kInterrupted)
      .value("OFF_HEAP", State::kOffHeap)
      .value("TAKEN", State::kTaken);
  // Native, so that no KeyboardInterrupt can come between `with` and these.
  nb::class_<StepHandle>(module, "Step")
      .def(nb::init<>())
      .def("__enter__",
           [](StepHandle& self) { host_depot().stepper().enter(self.step, origin_reader()); })
      .def("__exit__",
           [](StepHandle&, nb::args error) {
             host_depot().stepper().leave(nb::handle(error[0]).is_none());
           })
      .def("counters", counters)
      .def("temporaries", temporaries);
  module.def("interrupt_step", [] { host_depot().stepper().interrupt(); });
  module.def("start_history", [] { host_depot().history().start(origin_reader()); });
  module.def("finish_history", finish_history);
}

}  // namespace memstow
