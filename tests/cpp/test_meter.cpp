#include <thread>

#include "harness.h"
#include "manager/meter.h"

namespace memstow {
namespace {

thread_local bool is_busy_elsewhere = false;

}  // namespace

TEST(the_meter_sums_workers_peaks_and_ignores_bystanders) {
  DetourCount detours;
  Meter meter(detours);
  char blocks[5];
  const auto use = [&](char& block, std::size_t bytes) {
    for (int round = 0; round < 1000; ++round) {
      meter.count_allocation(&block, bytes);
      meter.count_free(&block);
    }
  };
  meter.start([] { return is_busy_elsewhere; });
  meter.count_free(&blocks[4]);  // from before the start
  {
    const std::jthread worker([&] { use(blocks[0], 10); });
    const std::jthread bystander([&] { is_busy_elsewhere = true, use(blocks[1], 1000); });
    meter.count_allocation(&blocks[2], 100);
    use(blocks[3], 1);
  }
  CHECK(meter.stop() == 111);
  meter.start([] { return false; });
  CHECK(meter.stop() == 0);
}

}  // namespace memstow
