#include "recompute/timeline.h"

#include <algorithm>
#include <stdexcept>

namespace memstow::recompute {

bool Timeline::assign(const Sequence& sequence) {
  keep_what_is_needed(sequence);
  if (!bind_reads()) return false;
  count_bytes();
  return true;
}

int Timeline::first_value_of(int step) const {
  return static_cast<int>(std::ranges::lower_bound(values, step, {}, &Value::birth) -
                          values.begin());
}

double Timeline::excess_over(Bytes target) const {
  double area = 0;
  for (const Bytes bytes : during) area += static_cast<double>(std::max<Bytes>(bytes - target, 0));
  return area;
}

// Copies the sequence to `ops`, without the pure ops whose results nothing reads.
void Timeline::keep_what_is_needed(const Sequence& sequence) {
  std::vector<char> is_wanted(problem_->sizes.size());
  ops.clear();
  positions.clear();
  for (int position = static_cast<int>(sequence.size()) - 1; position >= 0; --position) {
    if (sequence[position] == kNone) continue;
    const Problem::Op& op = problem_->ops[sequence[position]];
    bool is_needed = !op.is_pure;
    for (const int storage : op.writes) is_needed |= std::exchange(is_wanted[storage], 0) != 0;
    if (!is_needed) continue;
    for (const int storage : op.reads) is_wanted[storage] = 1;
    ops.push_back(sequence[position]);
    positions.push_back(position);
  }
  std::ranges::reverse(ops);
  std::ranges::reverse(positions);
}

// Finds the value that each read sees, and from that each value's lifetime.
bool Timeline::bind_reads() {
  values.clear();
  reads_.clear();
  first_read_.clear();
  latest_.assign(problem_->sizes.size(), kNone);
  turn_step = kNone;
  for (int step = 0; step < length(); ++step) {
    const Problem::Op& op = problem_->ops[ops[step]];
    if (ops[step] == problem_->turn) turn_step = step;
    first_read_.push_back(static_cast<int>(reads_.size()));
    for (const int storage : op.reads) {
      const int value = latest_[storage];
      if (value == kNone || !may_read(values[value], step)) return false;
      values[value].death = std::max(values[value].death, step == turn_step ? length() : step);
      reads_.push_back(value);
    }
    for (const int storage : op.writes) {
      const int earlier = std::exchange(latest_[storage], static_cast<int>(values.size()));
      values.push_back({storage, step, step, earlier});
    }
  }
  first_read_.push_back(static_cast<int>(reads_.size()));
  return true;
}

void Timeline::count_bytes() {
  during.assign(ops.size() + 2, 0);
  for (const Value& value : values) {
    during[value.birth] += problem_->sizes[value.storage];
    during[value.death + 1] -= problem_->sizes[value.storage];
  }
  during.resize(ops.size());
  overwritten.assign(ops.size(), kNone);
  peak = peak_step = 0;
  Bytes live = 0;
  for (int step = 0; step < length(); ++step) {
    during[step] = live += during[step];
    for (const auto& [source, result] : problem_->ops[ops[step]].in_place) {
      const auto is_last_read = [&, wanted = source](int value) {
        return values[value].storage == wanted && values[value].death == step;
      };
      if (std::ranges::none_of(reads_at(step), is_last_read)) continue;
      overwritten[step] = source;
      during[step] -= problem_->sizes[source];
      break;
    }
    if (during[step] > peak) peak = during[step], peak_step = step;
  }
}

Timeline timeline_of(const Problem& problem, const Sequence& sequence) {
  Timeline timeline(problem);
  if (!timeline.assign(sequence)) throw std::invalid_argument("an op reads what none has written");
  return timeline;
}

}  // namespace memstow::recompute
