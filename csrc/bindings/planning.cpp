#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "bindings/bindings.h"
#include "check/collisions.h"
#include "formats/pickle_screen.h"
#include "order/reorder.h"
#include "pack/pack.h"
#include "recompute/schedule.h"

namespace nb = nanobind;

namespace memstow {
namespace {

using Numbers = std::vector<std::int64_t>;
using Indices = std::vector<int>;
using OpTuple = std::tuple<Indices, Indices, Indices, std::vector<order::InPlace>>;

// A deadline that also lets Ctrl-C stop a search which has released the GIL. Only the main thread
// polls: it alone gets signals, and another thread that asked for the GIL while Python exits would
// abort the process.
Deadline interruptible(double seconds) {
  if (gettid() != getpid()) return Deadline(seconds);
  return Deadline(seconds, [] {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  });
}

auto pack_buffers(const Numbers& sizes, const Numbers& lowers, const Numbers& uppers,
                  std::int64_t alignment, double seconds, std::int64_t sufficient_height,
                  double tolerance) {
  Deadline deadline = interruptible(seconds);
  pack::Packing packing =
      pack::pack({sizes, lowers, uppers}, {alignment, sufficient_height, tolerance}, deadline);
  return std::tuple(std::move(packing.offsets), packing.height, packing.lower_bound,
                    packing.optimal);
}

void make_dataflow(order::Dataflow* self, const std::vector<OpTuple>& ops, const Numbers& sizes,
                   const Indices& kept) {
  std::vector<order::Dataflow::Op> converted;
  for (const auto& [predecessors, reads, writes, in_place] : ops) {
    converted.push_back({predecessors, reads, writes, in_place});
  }
  new (self) order::Dataflow(std::move(converted), sizes, kept);
}

Indices reorder(const order::Dataflow& graph, double seconds) {
  Deadline deadline = interruptible(seconds);
  return order::reorder(graph, deadline);
}

using RepeatableOp = std::tuple<Indices, Indices, Indices, std::vector<order::InPlace>, bool>;

void make_problem(recompute::Problem* self, const std::vector<RepeatableOp>& ops,
                  const Numbers& sizes, const Indices& makers, int turn,
                  const std::vector<bool>& is_forgotten) {
  new (self) recompute::Problem{{}, sizes, makers, turn, is_forgotten};
  for (const auto& [after, reads, writes, in_place, is_pure] : ops) {
    self->ops.push_back({after, reads, writes, in_place, is_pure});
  }
}

Indices without_budget(const recompute::Problem& problem, const Indices& listed, bool may_reorder) {
  Deadline deadline = interruptible(INFINITY);
  return recompute::without_budget(problem, listed, may_reorder, deadline);
}

Indices within_budget(const recompute::Problem& problem, const Indices& listed,
                      const std::vector<double>& costs, std::int64_t budget, bool is_quick) {
  Deadline deadline = interruptible(INFINITY);
  return recompute::within_budget(problem, listed, costs, budget, deadline, is_quick);
}

Indices improved(const recompute::Problem& problem, const Indices& sequence,
                 const std::vector<double>& costs, std::size_t listed_length) {
  Deadline deadline = interruptible(INFINITY);
  return recompute::improved(problem, sequence, costs, listed_length, deadline);
}

auto follow(const recompute::Problem& problem, const Indices& sequence) {
  const recompute::Timeline timeline = recompute::timeline_of(problem, sequence);
  return std::tuple(timeline.ops, timeline.overwritten, timeline.during);
}

}  // namespace

void bind_planning(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  module.def("pack", pack_buffers, without_gil);
  module.def("find_collisions", find_collisions, without_gil);
  module.def("screen_pickle",
             [](const nb::bytes& data) { screen_pickle({data.c_str(), data.size()}); });
  nb::class_<order::Dataflow>(module, "Dataflow")
      .def("__init__", make_dataflow)
      .def("reorder", reorder, without_gil)
      .def("choose_in_place", [](const order::Dataflow& graph, const Indices& ops) {
        return graph.profile(ops).in_place;
      });
  nb::class_<recompute::Problem>(module, "RecomputeProblem")
      .def("__init__", make_problem)
      .def("without_budget", without_budget, without_gil)
      .def("within_budget", within_budget, without_gil)
      .def("improved", improved, without_gil)
      .def("follow", follow);
}

}  // namespace memstow
