#include <algorithm>
#include <thread>

#include "blocks.h"
#include "step/history.h"
#include "step/stepper.h"

namespace memstow::step {
namespace {

struct Fixture {
  SmallHost device;
  Heap heap{device};
  Stepper stepper{heap};
  std::shared_ptr<Step> step = std::make_shared<Step>();
};

Recording random_recording(std::mt19937_64& random, std::size_t count) {
  Recording recording;
  for (std::size_t i = 0; i < count; ++i) {
    const auto death =
        static_cast<std::uint32_t>(i + 1 + random() % std::min<size_t>(count - i, 9));
    recording.push_back({kMinRecordedBytes + random_size(random, 18), death});
  }
  return recording;
}

struct Filled {
  unsigned char* data = nullptr;
  std::size_t size = 0;
  unsigned char mark = 0;
};

void check_and_free(Stepper& stepper, const Filled& block) {
  CHECK(block.data[0] == block.mark);
  CHECK(std::memcmp(block.data, block.data + 1, block.size - 1) == 0);
  CHECK(stepper.deallocate(block.data));
}

// Fills every byte of every block, and checks it at the block's death. Returns the survivors.
std::vector<Filled> play(Stepper& stepper, const std::shared_ptr<Step>& step,
                         const Recording& recording, unsigned char first_mark = 0) {
  std::vector<Filled> blocks;
  stepper.enter(step);
  for (std::size_t time = 0; time <= recording.size(); ++time) {
    for (std::size_t i = 0; i < time; ++i) {
      if (recording[i].death == time) check_and_free(stepper, std::exchange(blocks[i], {}));
    }
    if (time == recording.size()) break;
    const std::size_t size = recording[time].size;
    const auto mark = static_cast<unsigned char>(first_mark + time);
    blocks.push_back({static_cast<unsigned char*>(stepper.allocate(size)), size, mark});
    std::memset(blocks.back().data, mark, size);
  }
  stepper.leave(true);
  std::erase_if(blocks, [](const Filled& block) { return !block.data; });
  return blocks;
}

}  // namespace

TEST(wrong_plans_never_make_blocks_overlap) {
  Fixture f;
  std::mt19937_64 random(1);
  std::vector<Filled> kept;
  double hits = 0;
  for (int trial = 0; trial < 60; ++trial) {
    Recording recording = random_recording(random, 24);
    Plan plan(random() % 4 ? recording : random_recording(random, 1 + random() % 40));
    for (std::size_t& offset : plan.offsets) {
      const std::size_t wild[] = {0, random(), SIZE_MAX - 63, random() % (3 * MiB)};
      offset = random() % 5 ? random() % (3 * MiB) / 64 * 64 : wild[random() % 4];
    }
    const auto step = std::make_shared<Step>();
    step->adopt(std::move(plan));
    recording[random() % recording.size()].death = Block::kSurvives;
    kept.push_back(play(f.stepper, step, recording, static_cast<unsigned char>(random())).front());
    hits += step->hit_rate();
    if (random() % 2)
      check_and_free(f.stepper, std::exchange(kept.front(), kept.back())), kept.pop_back();
  }
  CHECK(hits > 10 && hits < 55);
  for (const Filled& block : kept) check_and_free(f.stepper, block);
  CHECK(f.heap.stats().live_bytes == 0);
}

TEST(a_warm_step_makes_no_device_call) {
  Fixture f;
  std::mt19937_64 random(2);
  Recording recording = random_recording(random, 30);
  for (Block& block : recording) block.size *= 8;
  for (int call = 0; call < 4; ++call) play(f.stepper, f.step, recording);
  const AllocatorStats before = f.heap.stats();
  play(f.stepper, f.step, recording);
  CHECK(f.step->state() == State::kReplaying && f.step->hit_rate() == 1);
  CHECK(f.heap.stats().device_calls == before.device_calls);
  CHECK(f.step->largest_plan()->height <= lower_bound_of(recording) * 101 / 100);
}

TEST(a_step_that_never_repeats_rests_and_keeps_few_plans) {
  Fixture f;
  std::mt19937_64 random(3);
  int rests = 0;
  for (std::size_t call = 0; call < 150; ++call) {
    Recording recording = random_recording(random, 12);
    for (Block& block : recording) block.size = kMinRecordedBytes + call * KiB;
    play(f.stepper, f.step, recording);
    rests += f.step->state() == State::kResting;
  }
  CHECK(rests > 40);
  CHECK(f.step->plans().size() <= Step::kMaxPlans);
}

TEST(steps_on_several_threads_share_the_arena_safely) {
  Fixture f;
  std::vector<std::jthread> threads;
  for (unsigned char seed = 0; seed < 4; ++seed) {
    threads.emplace_back([&, seed] {
      std::mt19937_64 random(seed);
      Recording recording = random_recording(random, 10);
      recording[3].death = Block::kSurvives;
      const auto step = std::make_shared<Step>();
      for (int call = 0; call < 15; ++call) {
        const Filled output = play(f.stepper, step, recording, seed * 50).front();
        const std::jthread other([&] { check_and_free(f.stepper, output); });
      }
    });
  }
  threads.clear();
  CHECK(f.heap.stats().live_bytes == 0);
}

TEST(a_long_history_keeps_its_peak) {
  Fixture f;
  History history(f.heap, [&] { return f.heap.stats(); });
  history.start(nullptr, 20);
  const auto allocate = [&](std::size_t bytes) {
    void* block = f.heap.allocate(bytes);
    history.count_allocation(block, bytes);
    return block;
  };
  const auto free = [&](void* block) { history.count_free(block), f.heap.deallocate(block); };
  void* const weights = allocate(3 * MiB);
  for (int round = 0; round < 1000; ++round) free(allocate(round == 300 ? 5 * MiB : MiB));
  free(weights);
  const History::Summary summary = history.finish();
  CHECK(!summary.is_whole && summary.blocks.size() <= 22);
  CHECK(summary.blocks.front().size == 3 * MiB);
  CHECK(std::ranges::max(summary.blocks, {}, &History::Block::size).size == 5 * MiB);
  CHECK(std::ranges::max(summary.samples, {}, &History::Sample::live_bytes).live_bytes == 8 * MiB);
}

TEST(a_history_of_small_gradients_stays_bounded) {
  Fixture f;
  History history(f.heap, [&] { return f.heap.stats(); });
  history.start(nullptr, 20);
  std::vector<void*> gradients(50);
  for (int step = 0; step < 100; ++step) {
    for (void*& each : gradients) {
      history.count_allocation(each = f.heap.allocate(256), 256);
      history.mark(each, 1, true);
    }
    history.advance_clock();
    for (void* each : gradients) history.count_free(each), f.heap.deallocate(each);
  }
  const std::size_t kept = history.finish().blocks.size();
  CHECK(kept >= gradients.size() && kept <= 2 * gradients.size());
}

TEST(a_history_counts_adopted_memory_once_and_apart) {
  Fixture f;
  History history(f.heap, [&] { return f.heap.stats(); });
  history.start(nullptr, 20);
  char mapped = 0;
  auto* const array = static_cast<char*>(f.heap.allocate(4 * MiB));
  history.adopt(&mapped, 50 * MiB, 1);
  history.count_allocation(array, 4 * MiB);
  history.adopt(array + MiB, MiB, 1);
  history.disown(array), history.disown(&mapped);
  const History::Summary summary = history.finish();
  CHECK(summary.blocks.size() == 2 && summary.blocks[0].died && !summary.blocks[1].died);
  CHECK(std::ranges::max(summary.samples, {}, &History::Sample::live_bytes).live_bytes == 4 * MiB);
  f.heap.deallocate(array);
}

TEST(a_history_forgets_a_refusal_that_the_program_outlived) {
  for (const int later_events : {3, 30}) {
    Fixture f;
    History history(f.heap, [&] { return f.heap.stats(); });
    history.start(nullptr, 20);
    history.count_refusal(GiB);
    for (int event = 0; event < later_events; ++event) history.advance_clock();
    CHECK(history.finish(true).refused.has_value() == (later_events == 3));
  }
}

}  // namespace memstow::step
