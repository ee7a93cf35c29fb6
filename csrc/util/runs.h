#pragma once

#include <cstddef>

namespace memstow {

// The indices [first, end).
struct Run {
  std::size_t first;
  std::size_t end;

  std::size_t size() const { return end - first; }
  bool empty() const { return first >= end; }
};

// The first maximal run of indices inside `within` that all match; empty if none does.
template <typename Matches>
Run first_run(Run within, Matches matches) {
  std::size_t first = within.first;
  while (first < within.end && !matches(first)) ++first;
  if (first >= within.end) return {within.end, within.end};
  std::size_t end = first + 1;
  while (end < within.end && matches(end)) ++end;
  return {first, end};
}

// Calls visit(run) for each maximal run of matching indices, so that neighbouring pages can share
// one system call.
template <typename Matches, typename Visit>
void for_each_run(Run within, Matches matches, Visit visit) {
  for (Run run = first_run(within, matches); !run.empty();
       run = first_run({run.end, within.end}, matches)) {
    visit(run);
  }
}

}  // namespace memstow
