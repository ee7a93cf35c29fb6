#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "bindings/python_origin.h"
#include "hooks/cuda_hooks.h"
#include "hooks/host_hooks.h"

namespace nb = nanobind;

namespace memstow {
namespace {

using step::State;
using step::Step;

// Python's view of a step. It holds one Step for the host, and one for each GPU that is open when a
// call begins.
class StepHandle {
 public:
  struct Part {
    DeviceAllocator* allocator;
    std::shared_ptr<Step> step = std::make_shared<Step>();
  };

  void enter() {
    for (const int index : open_cuda_indices()) {
      DeviceAllocator* const allocator = find_cuda_allocator(index);
      if (std::ranges::count(parts_, allocator, &Part::allocator) == 0)
        parts_.push_back({allocator});
    }
    const step::OriginReader read_origin = origin_reader();
    entered_.push_back(parts_.size());
    ++calls_;
    for (const Part& part : parts_) part.allocator->stepper().enter(part.step, read_origin);
  }

  void leave(bool has_succeeded) {
    const std::size_t count = entered_.empty() ? 0 : entered_.back();
    if (count > 0) entered_.pop_back();
    for (std::size_t i = 0; i < std::min(count, parts_.size()); ++i)
      parts_[i].allocator->stepper().leave(has_succeeded);
  }

  std::uint64_t calls() const { return calls_; }
  // The part to report on: the one with the largest arena, or else one that had blocks to plan.
  const Part& main_part() const {
    return *std::ranges::max_element(parts_, {}, [](const Part& part) {
      const step::Plan* const plan = part.step->largest_plan();
      return std::pair(plan ? plan->height : 0, part.step->state() != State::kNothingToPlan);
    });
  }

 private:
  std::vector<Part> parts_{{&host_allocator()}};
  // For each call under way on this thread, how many parts it entered.
  static inline thread_local std::vector<std::size_t> entered_;
  std::uint64_t calls_ = 0;
};

void interrupt_steps() {
  host_allocator().stepper().interrupt();
  for (const int index : open_cuda_indices()) find_cuda_allocator(index)->stepper().interrupt();
}

using BlockRow = std::tuple<std::size_t, std::uint64_t, std::uint64_t, std::string>;

auto counters(const StepHandle& handle) {
  const Step& step = *handle.main_part().step;
  std::size_t lower_bound = 0;
  for (const step::Plan& plan : step.plans()) lower_bound = std::max(lower_bound, plan.lower_bound);
  const step::Plan* largest = step.largest_plan();
  return std::tuple(handle.calls(), step.plans().size(), largest ? largest->height : 0, lower_bound,
                    step.state(), step.hit_rate());
}

std::vector<BlockRow> temporaries(const StepHandle& handle) {
  std::vector<BlockRow> rows;
  const auto& [allocator, of_device] = handle.main_part();
  const step::Plan* plan = of_device->largest_plan();
  for (std::size_t i = 0; plan && i < plan->slots.size(); ++i) {
    const step::Block& slot = plan->slots[i];
    if (!slot.is_temporary()) continue;
    rows.emplace_back(slot.size, i, slot.death, allocator->stepper().origin(slot.origin));
  }
  return rows;
}

// Returns the positions of the entries whose addresses are not the allocators' own.
std::vector<std::size_t> mark_blocks(
    const std::vector<std::pair<std::uintptr_t, std::uint32_t>>& entries, bool replaces) {
  std::vector<std::size_t> missing;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const auto [address, mark] = entries[i];
    if (!host_allocator().history().mark(reinterpret_cast<void*>(address), mark, replaces))
      missing.push_back(i);
  }
  return missing;
}

auto finish_history(bool at_refusal) {
  const step::History::Summary summary = host_allocator().history().finish(at_refusal);
  std::vector<std::tuple<std::size_t, std::uint64_t, std::uint64_t, std::string, std::uint64_t,
                         std::optional<std::uint64_t>, std::uint32_t>>
      blocks;
  for (const step::History::Block& each : summary.blocks) {
    blocks.emplace_back(each.size, each.lower, each.upper, summary.origins[each.origin], each.born,
                        each.died, each.mark);
  }
  std::vector<std::tuple<double, std::size_t, std::size_t, std::size_t>> samples;
  for (const auto& [seconds, live, reserved, resident] : summary.samples) {
    samples.emplace_back(seconds, live, reserved, resident);
  }
  return std::tuple(blocks, summary.is_whole, samples, summary.refused);
}

}  // namespace

// Step is not thread-safe. These calls keep the GIL, which serializes them.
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
  // This is in C++ so that a KeyboardInterrupt cannot separate __enter__ from __exit__.
  nb::class_<StepHandle>(module, "Step")
      .def(nb::init<>())
      .def("__enter__", &StepHandle::enter)
      .def("__exit__",
           [](StepHandle& self, nb::args error) { self.leave(nb::handle(error[0]).is_none()); })
      .def("counters", counters)
      .def("temporaries", temporaries);
  module.def("interrupt_step", interrupt_steps);
  module.def("start_history", [] { host_allocator().history().start(origin_reader()); });
  module.def("tag_history", [](std::uint64_t tag) { host_allocator().history().set_tag(tag); });
  module.def("advance_history", [] { return host_allocator().history().advance_clock(); });
  module.def("mark_blocks", mark_blocks);
  module.def("adopt_block", [](std::uintptr_t address, std::size_t bytes, std::uint32_t mark) {
    host_allocator().history().adopt(reinterpret_cast<void*>(address), bytes, mark);
  });
  module.def("disown_block", [](std::uintptr_t address) {
    host_allocator().history().disown(reinterpret_cast<void*>(address));
  });
  module.def("finish_history", finish_history);
}

}  // namespace memstow
