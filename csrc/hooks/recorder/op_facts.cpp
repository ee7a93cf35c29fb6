#include "hooks/recorder/op_facts.h"

#include <unordered_map>

#include "hooks/recorder/call.h"

namespace memstow::recorder {
namespace {

auto& rules_by_name = *new std::unordered_map<std::string, std::uint32_t>;

OpFacts find_facts(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  const std::string_view space = std::string_view(name).substr(0, name.find(':'));
  OpFacts facts;
  if (const auto found = rules_by_name.find(name); found != rules_by_name.end()) {
    facts.rules = found->second;
  }
  facts.is_known = space == "aten" || facts.has(kCompiledGraph);
  facts.is_communication = space.find("c10d") != space.npos || space == "symm_mem";
  if (!facts.is_known) return facts;
  facts.is_reshaping = op.hasTag(at::Tag::inplace_view);
  facts.is_composite = op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
  facts.is_foreach = name.rfind("aten::_foreach_", 0) == 0;
  facts.skims_first = facts.has(kSkimsFirst) || facts.is_reshaping;
  facts.is_seeded = op.hasTag(at::Tag::nondeterministic_seeded);
  if (op.hasTag(at::Tag::nondeterministic_bitwise)) facts.rules |= kNondeterministic;
  for (const c10::Argument& result : schema.returns()) {
    const bool is_tensor = result.type()->str().find("Tensor") != std::string::npos;
    facts.returns_tensors |= is_tensor && !result.alias_info();
  }
  for (const c10::Argument& argument : schema.arguments()) {
    const int index = static_cast<int>(facts.access.size());
    const std::string& called = argument.name();
    const bool is_statistic = called == "running_mean" || called == "running_var";
    const bool is_written = (argument.alias_info() && argument.alias_info()->isWrite()) ||
                            (is_statistic && facts.has(kWritesStatistics));
    const bool is_overwritten = argument.is_out() || (index == 0 && facts.has(kOverwritesSelf));
    facts.access.push_back(!is_written      ? OpFacts::kRead
                           : is_overwritten ? OpFacts::kOverwrite
                                            : OpFacts::kWrite);
    facts.writes |= is_written;
    if (called == "generator") facts.generator = index;
    if (called == "dropout_p" || called == "dropout") facts.dropout = index;
    if (called == "transposed") facts.transposed = index;
  }
  return facts;
}

}  // namespace

void add_rule(const char* op_name, std::uint32_t rules) { rules_by_name[op_name] |= rules; }

const OpFacts& facts_of(const c10::OperatorHandle& op) {
  thread_local std::unordered_map<const c10::FunctionSchema*, OpFacts> known;
  const auto found = known.find(&op.schema());
  if (found != known.end()) return found->second;
  return known.emplace(&op.schema(), find_facts(op)).first->second;
}

bool OpFacts::draws(c10::ArrayRef<c10::IValue> arguments) const {
  if (generator >= 0) return true;
  const bool is_off =
      dropout >= 0 && arguments[dropout].isDouble() && !arguments[dropout].toDouble();
  return is_seeded && !is_off;
}

bool OpFacts::is_nondeterministic(c10::ArrayRef<c10::IValue> arguments, c10::Device device) const {
  // A transposed convolution runs the kernels of a backward pass.
  const bool is_transposed =
      transposed >= 0 && arguments[transposed].isBool() && arguments[transposed].toBool();
  return has(kNondeterministic) ||
         (!device.is_cpu() && (has(kNondeterministicOnGpu) || is_transposed));
}

bool OpFacts::is_see_through(c10::ArrayRef<c10::IValue> arguments) const {
  bool has_other_tensors = false;
  for_each_tensor(arguments, [&](const at::Tensor& tensor, Position) {
    has_other_tensors |= !is_plain(tensor);
  });
  return !is_known || is_reshaping || is_composite || has_other_tensors ||
         (generator < 0 && draws(arguments));
}

tape::Reason OpFacts::reason_to_keep(c10::ArrayRef<c10::IValue> arguments,
                                     c10::Device device) const {
  using tape::Reason;
  if (is_communication) return Reason::kCommunication;
  if (!is_known) return Reason::kRawKernel;
  if (generator < 0 && draws(arguments)) return Reason::kOwnGenerator;
  if (has(kFillsNothing)) return Reason::kUnfilled;
  if (has(kNeverAgain) || is_see_through(arguments)) return Reason::kUnrecordable;
  return is_nondeterministic(arguments, device) ? Reason::kNondeterministic : Reason::kNotWorthIt;
}

bool is_view(const c10::FunctionSchema& schema) {
  const auto& results = schema.returns();
  return !results.empty() && results[0].alias_info() && !schema.is_mutable();
}

namespace {

std::size_t guess_by_shapes(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const c10::FunctionSchema& schema = op.schema();
  const OpFacts& facts = facts_of(op);
  if (facts.writes && !facts.returns_tensors) return 0;
  std::vector<at::Tensor> tensors;
  double elements = 0, width = 1, in_lists = 0;
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    const c10::IValue& argument = arguments[index];
    const std::string& called = schema.arguments()[index].name();
    if (argument.isTensor() && argument.toTensor().defined()) {
      if (is_plain(argument.toTensor())) tensors.push_back(argument.toTensor());
    } else if (argument.isTensorList()) {
      for (const c10::IValue& each : argument.toListRef()) {
        const at::Tensor& tensor = each.toTensor();
        if (tensor.defined() && is_plain(tensor)) in_lists += static_cast<double>(tensor.nbytes());
      }
    } else if (argument.isIntList() && called.find("size") != called.npos) {
      elements = std::max<double>(elements, c10::multiply_integers(argument.toIntVector()));
    } else if (argument.isInt() && called == "dtype" && facts.is_known) {
      width = std::max<double>(width, c10::elementSize(argument.toScalarType()));
    } else if (argument.isInt() && called == "num_weights" && !tensors.empty()) {
      elements = static_cast<double>(argument.toInt() * tensors[0].size(-1));
    }
  }
  if (tensors.empty() && width == 1) width = 4;
  std::vector<std::int64_t> broadcast;
  double inputs = 0;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_floating_point() || tensors.size() == 1)
      width = std::max<double>(width, tensor.itemsize());
    broadcast.resize(std::max<std::size_t>(broadcast.size(), tensor.dim()), 1);
    for (std::int64_t back = 0; back < tensor.dim(); ++back) {
      broadcast[back] = std::max(broadcast[back], tensor.size(-1 - back));
    }
    inputs += static_cast<double>(tensor.numel());
  }
  const std::string& name = schema.name();
  const std::size_t count = tensors.size();
  // The elements of a tensor apart from those along one dimension.
  const auto across = [](const at::Tensor& tensor, std::int64_t dim) {
    if (!tensor.dim() || !tensor.numel()) return 0.0;
    return static_cast<double>(tensor.numel() / tensor.size(dim));
  };
  if (op.hasTag(at::Tag::pointwise)) {
    elements = static_cast<double>(c10::multiply_integers(broadcast));
  } else if (name.size() > 2 && name.substr(name.size() - 2) == "mm" && count >= 2) {
    // The products that add, such as addmm, take their addend first.
    const std::size_t left = name.find("add") != name.npos && count > 2;
    elements = across(tensors[left], -1) * static_cast<double>(tensors[left + 1].size(-1));
  } else if ((name == "aten::embedding" || name == "aten::index_select") && count == 2) {
    const std::int64_t dim = name == "aten::embedding" ? 0 : arguments[1].toInt();
    elements = across(tensors[0], dim) * static_cast<double>(tensors[1].numel());
  } else if (name == "aten::convolution" && count >= 2) {
    const bool is_transposed = arguments[facts.transposed].toBool();
    const auto stride = static_cast<double>(c10::multiply_integers(arguments[3].toIntVector()));
    const auto channels = static_cast<double>(tensors[1].size(is_transposed));
    elements = across(tensors[0], 1) * channels * (is_transposed ? stride : 1 / stride);
  } else {
    elements = std::max(elements, inputs);
  }
  return static_cast<std::size_t>(elements * width + in_lists);
}

}  // namespace

std::size_t guess_growth(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  try {
    return guess_by_shapes(op, arguments);
  } catch (const c10::Error&) {
    // The op only looks like one that is known.
    return 0;
  }
}

}  // namespace memstow::recorder
