#pragma once

#include "forecast/paces.h"
#include "forecast/program.h"

// Tells what a budget would do to a program, by running its log through fit's own tape, evictor and
// pager. No kernel runs and no page is touched: each op and each move only adds its seconds.
namespace memstow::forecast {

// The figures are those of all the judged ops together.
struct Outcome {
  std::size_t peak_bytes = 0;
  // Beyond the ops' own time.
  double recomputing_seconds = 0, paging_seconds = 0;
  std::uint64_t bytes_read = 0, bytes_written = 0;
  // False if some op had to work on a file's pages. Its time is then much higher, and not known.
  bool do_ops_fit = true;
};

Outcome run(const Program& program, std::size_t budget, const Paces& paces);

}  // namespace memstow::forecast
