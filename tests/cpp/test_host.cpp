#include <filesystem>
#include <fstream>
#include <map>

#include "blocks.h"
#include "device/host_range.h"

namespace memstow {
namespace {

// What HostMemory reads on a machine of 1,000 KiB, 800 of them available, with these files.
MemoryInfo read_with(std::map<std::string, std::string> files) {
  const auto root =
      std::filesystem::temp_directory_path() / ("memstow-" + std::to_string(getpid()));
  files["proc/meminfo"] = "MemTotal:  1000 kB\nMemFree:  100 kB\nMemAvailable:  800 kB\n";
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }
  const MemoryInfo info = HostMemory(root).read();
  std::filesystem::remove_all(root);
  return info;
}

}  // namespace

TEST(without_a_cgroup_the_machine_counts) {
  const MemoryInfo info = read_with({});
  CHECK(info.free_bytes == 800 * KiB && info.total_bytes == 1000 * KiB);
}

TEST(cgroup_v2_heeds_an_ancestor_and_counts_page_cache_as_free) {
  const MemoryInfo info = read_with({
      {"proc/self/cgroup", "0::/pod/app\n"},
      {"proc/self/mountinfo", "30 25 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw\n"},
      {"cg/pod/app/memory.max", "max\n"},
      {"cg/pod/memory.max", "50000\n"},
      {"cg/pod/memory.current", "40000\n"},
      {"cg/pod/memory.stat", "anon 1\ninactive_file 3000\nactive_file 2000\n"},
  });
  CHECK(info.free_bytes == 15000 && info.total_bytes == 50000);
}

TEST(cgroup_v1_mounted_from_inside_a_container) {
  const MemoryInfo info = read_with({
      {"proc/self/cgroup", "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n"},
      {"proc/self/mountinfo",
       "1 0 0:1 /docker/a /cpu rw - cgroup cgroup rw,cpu\n"
       "2 0 0:2 /docker/a /cg rw - cgroup cgroup rw,memory\n"},
      {"cg/memory.limit_in_bytes", "50000\n"},
      {"cg/memory.usage_in_bytes", "60000\n"},
      {"cg/memory.stat", "inactive_file 1\ntotal_inactive_file 4000\n"},
  });
  CHECK(info.free_bytes == 0 && info.total_bytes == 50000);
}

TEST(cgroup_v1_heeds_the_limit_of_a_parent_that_is_not_mounted) {
  const MemoryInfo info = read_with({
      {"proc/self/cgroup", "4:memory:/task/app\n"},
      {"proc/self/mountinfo", "2 0 0:2 /task/app /cg ro - cgroup cgroup rw,memory\n"},
      {"cg/memory.limit_in_bytes", "9223372036854771712\n"},
      {"cg/memory.usage_in_bytes", "10000\n"},
      {"cg/memory.stat", "hierarchical_memory_limit 50000\n"},
  });
  CHECK(info.free_bytes == 40000 && info.total_bytes == 50000);
}

TEST(cgroup_v2_heeds_memory_high_and_counts_reclaimable_slab_as_free) {
  const MemoryInfo info = read_with({
      {"proc/self/cgroup", "0::/\n"},
      {"proc/self/mountinfo", "30 25 0:26 / /cg rw - cgroup2 cgroup2 rw\n"},
      {"cg/memory.max", "90000\n"},
      {"cg/memory.high", "50000\n"},
      {"cg/memory.current", "40000\n"},
      {"cg/memory.stat", "slab_unreclaimable 700\nslab_reclaimable 3000\nslab 3700\n"},
  });
  CHECK(info.free_bytes == 13000 && info.total_bytes == 50000);
}

TEST(past_the_mapping_budget_a_move_discards) {
  const auto range = SmallHost().reserve(GiB);
  auto* memory = reinterpret_cast<unsigned char*>(range->base());
  static_cast<HostRange&>(*range).set_mapping_budget(2);
  CHECK(range->map({0, 2}, true));
  std::memset(memory, 1, 2 * kPageBytes);
  CHECK(range->move({0, 1}, 10) && range->resident_bytes(10) == kPageBytes);
  CHECK(!range->move({1, 2}, 20) && resident_bytes(memory, 2 * kPageBytes) == 0);
  range->unmap({10, 11});
  CHECK(range->map({0, 1}, true) && range->move({0, 1}, 20));
}

TEST(a_foreign_mapping_in_the_range_is_left_alone) {
  auto range = SmallHost().reserve(GiB);
  void* wanted = reinterpret_cast<void*>(range->base() + 5 * kPageBytes);
  auto* foreign = static_cast<unsigned char*>(
      mmap(wanted, 4 * KiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  CHECK(foreign == wanted);
  *foreign = 42;
  CHECK(!range->map({4, 7}, true));
  CHECK(range->map({0, 1}, true) && !range->move({0, 1}, 5));
  range.reset();
  CHECK(*foreign == 42);
  munmap(foreign, 4 * KiB);
}

}  // namespace memstow
