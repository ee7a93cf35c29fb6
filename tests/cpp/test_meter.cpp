#include <thread>

#include "harness.h"
#include "manager/meter.h"

namespace memstow {
namespace {

thread_local bool is_busy_elsewhere = false;

}  // namespace

TEST(the_meter_sums_workers_peaks_and_ignores_unrelated_threads) {
  SlowPathCount slow_path_count;
  Meter meter(slow_path_count);
  char blocks[5];
  const auto use = [&](char& block, std::size_t bytes) {
    for (int round = 0; round < 1000; ++round) {
      meter.count_allocation(&block, bytes);
      meter.count_free(&block);
    }
  };
  const Meter::Id id = meter.start({.is_unrelated_thread = [] { return is_busy_elsewhere; }});
  meter.count_free(&blocks[4]);  // from before the start
  {
    const std::jthread worker([&] { use(blocks[0], 10); });
    const std::jthread unrelated([&] { is_busy_elsewhere = true, use(blocks[1], 1000); });
    meter.count_allocation(&blocks[2], 100);
    use(blocks[3], 1);
  }
  CHECK(meter.stop(id).peak_bytes == 111);
  CHECK(meter.stop(meter.start({})).peak_bytes == 0 && slow_path_count == 0);
}

TEST(a_cap_refuses_and_a_private_measurement_is_hidden) {
  SlowPathCount slow_path_count;
  Meter meter(slow_path_count);
  char blocks[3];
  const auto take = [&](char& block, std::size_t bytes) {
    try {
      meter.admit(bytes);
    } catch (const OutOfMemory&) {
      return false;
    }
    meter.count_allocation(&block, bytes);
    return true;
  };
  const Meter::Id outer = meter.start({.cap_bytes = 100});
  CHECK(take(blocks[0], 60) && !take(blocks[1], 41));
  const Meter::Id inner = meter.start({.is_private = true});
  CHECK(take(blocks[1], 500) && meter.stop(inner).peak_bytes == 500);
  meter.count_free(&blocks[0]);
  CHECK(take(blocks[2], 100));
  const Meter::Reading reading = meter.stop(outer);
  CHECK(reading.peak_bytes == 100 && reading.wanted_bytes == 101);
}

}  // namespace memstow
