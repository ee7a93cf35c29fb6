#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "tape/tape.h"

namespace memstow::recorder {

// What a schema does not say. The numbers are those of `Rule` in op_rules.py.
enum Rule : std::uint32_t {
  kWritesStatistics = 1,
  kOverwritesSelf = 2,
  kFillsNothing = 4,
  kNondeterministic = 8,
  kNondeterministicOnGpu = 16,
  kNeverAgain = 32,
  kCompiledGraph = 64,
  kSkimsFirst = 128,
};

// Call this only before the first op is recorded.
void add_rule(const char* op_name, std::uint32_t rules);

struct OpFacts {
  enum Access : std::uint8_t { kRead, kWrite, kOverwrite };

  bool has(Rule rule) const { return rules & rule; }
  // Whether this call draws random numbers.
  bool draws(c10::ArrayRef<c10::IValue> arguments) const;
  bool is_nondeterministic(c10::ArrayRef<c10::IValue> arguments, c10::Device device) const;
  // Whether this call is left out of the record, and the ops that it calls are seen instead.
  bool is_see_through(c10::ArrayRef<c10::IValue> arguments) const;
  // Why this call cannot run again, or else kNotWorthIt.
  tape::Reason reason_to_keep(c10::ArrayRef<c10::IValue> arguments, c10::Device device) const;

  std::uint32_t rules = 0;
  // Any other op may run the user's Python, so it is never run again.
  bool is_known = false;
  bool is_communication = false;
  // Whether it changes a tensor's shape or storage, and none of its values.
  bool is_reshaping = false;
  // Whether it only calls other ops, which it may choose by what autograd knows of its inputs.
  bool is_composite = false;
  // Whether it calls one op for each tensor of its lists, on the CPU.
  bool is_foreach = false;
  // Whether it reads few of its first operand's bytes, or none.
  bool skims_first = false;
  bool is_seeded = false, returns_tensors = false, writes = false;
  // The positions of these arguments, or -1.
  int generator = -1, dropout = -1, transposed = -1;
  std::vector<Access> access;
};

const OpFacts& facts_of(const c10::OperatorHandle& op);
bool is_view(const c10::FunctionSchema& schema);

// A guess at the bytes of an op's results, for a call whose like has never run.
std::size_t guess_growth(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

}  // namespace memstow::recorder
