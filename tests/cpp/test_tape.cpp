#include <algorithm>
#include <random>
#include <utility>

#include "harness.h"
#include "tape/eviction.h"

namespace memstow::tape {
namespace {

// Its bytes are one number, and an op adds a constant to a weighted sum of its inputs.
struct Number final : Storage {
  bool is_alive() const override { return is_in_program || is_wanted(); }
  bool is_shared() const override { return is_in_program; }
  void set_held(bool) override {}
  void drop() override { dropped = std::exchange(content, 0); }
  void leave() override {}
  std::shared_ptr<Storage> copy() override {
    const auto made = std::make_shared<Number>();
    made->content = content, made->is_in_program = false;
    return made;
  }

  std::uint64_t content = 0, dropped = 0;
  bool is_in_program = true;
};

using Handle = std::shared_ptr<Number>;
constexpr std::size_t kBytes = 1000;

struct Program {
  Handle input(std::uint64_t content, std::size_t bytes = kBytes) {
    const auto made = std::make_shared<Number>();
    made->content = content;
    tape.add(made, bytes, Reason::kRawKernel, 0);
    return made;
  }

  // With `target`, the op writes there.
  Handle run(const std::vector<Handle>& operands, double seconds = 1, Handle target = nullptr) {
    const auto constant = std::make_shared<std::uint64_t>(++ops);
    std::uint64_t content = *constant;
    std::vector<Value*> inputs;
    for (const Handle& each : operands) {
      if (!each->value) tape.add(each, kBytes, Reason::kOlder, 0);
      inputs.push_back(each->value), content = 31 * content + each->content;
    }
    Op* const op = tape.begin_op(inputs, true);
    if (target) tape.overwrite(*target, Reason::kNotWorthIt, 0);
    const Handle result = target ? target : input(0);
    result->content = content;
    tape.finish_op(op, constant, {result.get()}, seconds, 0);
    return result;
  }

  Handle saved(Handle storage) {
    if (!storage->value) tape.add(storage, kBytes, Reason::kOlder, 0);
    slots.emplace_back(storage, tape.save(*storage));
    return storage;
  }

  // Returns the most values that one plan brought back.
  std::size_t backward() {
    std::size_t largest = 0;
    tape.trim();
    for (; !slots.empty(); slots.pop_back()) {
      const auto [storage, stamp] = slots.back();
      tape.reach(*storage, stamp);
      if (storage->is_dropped) largest = std::max(largest, recompute(*storage));
      CHECK(!storage->is_dropped);
      tape.unsave(*storage, stamp);
    }
    return largest;
  }

  std::size_t recompute(Storage& dropped) {
    const std::optional<Plan> plan = tape.plan(dropped);
    CHECK(plan.has_value());
    std::vector<std::optional<std::uint64_t>> known(plan->variables.size());
    const auto home = [&](std::size_t each) {
      return static_cast<Number*>(plan->variables[each].storage.get());
    };
    for (std::size_t each = 0; each < known.size(); ++each) {
      if (plan->variables[each].is_given) known[each] = home(each)->content;
    }
    std::size_t restored = 0;
    for (const Plan::Step& step : plan->steps) {
      std::uint64_t content = *static_cast<const std::uint64_t*>(step.call.get());
      for (const std::size_t each : step.inputs) content = 31 * content + known[each].value();
      known[step.results[0]] = content;
      most_times = std::max(most_times, step.times_recomputed);
      if (Number* const storage = home(step.results[0])) {
        CHECK(content == storage->dropped);
        storage->content = content;
        tape.note_restored(*storage), ++restored;
      }
    }
    return restored;
  }

  Tape tape;
  Evictor evictor{tape, {0, 0}};
  std::vector<std::pair<Handle, std::uint64_t>> slots;
  std::uint64_t ops = 0;
  std::uint32_t most_times = 0;
};

Handle let_go(Handle& old, Handle next) {
  old->is_in_program = false;
  return old = next;
}

}  // namespace

TEST(the_cheapest_values_are_dropped_first_and_only_as_many_as_are_asked_for) {
  Program program;
  std::vector<Handle> cheap, costly;
  Handle x = program.input(1);
  for (int layer = 0; layer < 20; ++layer) {
    costly.push_back(program.saved(let_go(x, program.run({x}, 50))));
    cheap.push_back(program.saved(let_go(x, program.run({x}, 1))));
  }
  CHECK(program.evictor.evict({.bytes = 10 * kBytes}) == 10 * kBytes);
  CHECK(std::ranges::count(cheap, true, &Number::is_dropped) == 10 && cheap[0]->is_dropped);
  // The program still holds the last one.
  CHECK(program.evictor.evict({.bytes = 99 * kBytes, .most_seconds_per_byte = 0.01}) == 9 * kBytes);
  CHECK(std::ranges::none_of(costly, &Number::is_dropped));
  program.backward();
}

TEST(a_long_chain_keeps_about_its_square_root_and_runs_each_op_once_more) {
  Program program;
  Handle x = program.input(1);
  for (int step = 0; step < 2500; ++step) {
    program.saved(let_go(x, program.run({x})));
    program.evictor.evict({.bytes = SIZE_MAX / 2});
  }
  CHECK(program.tape.activation_bytes() <= 100 * kBytes);
  CHECK(program.backward() <= 50);
  CHECK(program.most_times == 1);
}

TEST(a_write_to_an_input_copies_it_only_while_an_op_needs_it) {
  Program program;
  const Handle weight = program.input(7), unused = program.input(8);
  program.saved(program.run({weight}))->is_in_program = false;
  program.evictor.evict({.bytes = kBytes});
  const std::size_t count = program.tape.storages().size();
  program.tape.overwrite(*unused, Reason::kRawKernel, 0);
  CHECK(program.tape.storages().size() == count);
  program.tape.overwrite(*weight, Reason::kRawKernel, 0);
  weight->content = 0;
  CHECK(program.tape.storages().size() == count + 1);
  CHECK(program.backward() == 1);
  program.tape.trim();
  CHECK(program.tape.storages().empty());
}

TEST(a_value_is_lost_with_the_expendable_copy_that_it_needs) {
  Program program;
  const Handle weight = program.input(7), result = program.saved(program.run({weight}));
  result->is_in_program = false;
  program.evictor.evict({.bytes = kBytes});
  program.tape.overwrite(*weight, Reason::kRawKernel, 0, /*is_expendable=*/true);
  program.tape.release_expendable();
  CHECK(!program.tape.plan(*result).has_value());
  CHECK(program.tape.storages().size() == 2);
}

TEST(a_large_input_that_only_the_tape_holds_is_let_go) {
  Program program;
  const Handle raw = program.input(7, 1 << 20), result = program.saved(program.run({raw}));
  raw->is_in_program = result->is_in_program = false;
  CHECK(raw->is_held && can_drop(*result));
  program.tape.release_unprofitable();
  CHECK(!raw->is_held && !can_drop(*result));
}

TEST(what_the_program_still_holds_does_not_keep_the_pass_alive) {
  Program program;
  const Handle input = program.input(1), loss = program.run({program.saved(program.run({input}))});
  input->is_in_program = false;
  const Handle gradient = program.run({loss});
  program.backward();
  CHECK(program.tape.storages().empty());
}

TEST(a_chain_that_saves_nothing_does_not_grow_or_overflow_the_stack) {
  Program program;
  Handle x = program.input(1);
  for (int step = 0; step < 100'000; ++step) let_go(x, program.run({x}));
  CHECK(program.tape.storages().size() < 200);
  for (int step = 0; step < 100'000; ++step) program.saved(let_go(x, program.run({x})));
}

TEST(random_programs_come_back_with_their_values_and_leave_nothing) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    Program program;
    std::vector<Handle> variables{program.input(1), program.input(2), program.input(3)};
    const auto any = [&]() -> Handle& { return variables[random() % variables.size()]; };
    for (int line = 0; line < 120; ++line) {
      Handle& chosen = any();
      const auto seconds = static_cast<double>(1 + random() % 20);
      switch (random() % 10) {
        case 0:
          program.run({chosen, any()}, seconds, chosen);
          break;
        case 1:
          if (chosen->value) program.tape.overwrite(*chosen, Reason::kRawKernel, 0);
          chosen->content += 1;
          break;
        case 2:
          program.evictor.evict({.bytes = random() % 9 * kBytes, .is_nested = random() % 2 == 0});
          break;
        case 3:
          if (random() % 4 == 0) program.tape.cut();
          if (random() % 4 == 0) program.tape.trim();
          break;
        default:
          let_go(chosen, program.run({any(), any()}, seconds));
          if (random() % 3) program.saved(chosen);
      }
    }
    program.backward();
    program.tape.trim();
    CHECK(program.tape.storages().empty() && program.tape.activation_bytes() == 0);
  }
}

}  // namespace memstow::tape
