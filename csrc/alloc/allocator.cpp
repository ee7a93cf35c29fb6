#include "alloc/allocator.h"

#include <array>
#include <bit>
#include <cstdio>
#include <stdexcept>

#include "util/bytes.h"

namespace memstow {
namespace {

std::array<char, 64> describe(std::size_t bytes) {
  std::array<char, 64> text{};
  std::snprintf(text.data(), text.size(), "%.1f MiB (%zu bytes)", static_cast<double>(bytes) / MiB,
                bytes);
  return text;
}

const char* explain(Shortage cause, const Device& device) {
  switch (cause) {
    case Shortage::kLimit:
      return "Use a smaller batch, or raise the limit.";
    case Shortage::kHeadroom:
      return "The container or machine has no more to give (limit \"auto\"). Use a smaller batch.";
    default:
      return device.explain_refusal();
  }
}

}  // namespace

void Request::check() const {
  if (!std::has_single_bit(alignment) || alignment > kPageBytes) {
    throw std::invalid_argument("alignment must be a power of two, at most 2 MiB");
  }
}

OutOfMemory::OutOfMemory(Shortage cause, std::size_t requested_bytes, const AllocatorStats& stats,
                         std::size_t limit_bytes, const Device& device) {
  std::snprintf(message_, sizeof message_,
                "memstow: out of memory: requested %s, live %s, reserved %s, limit %s. %s",
                describe(requested_bytes).data(), describe(stats.live_bytes).data(),
                describe(stats.reserved_bytes).data(),
                limit_bytes == kUnlimited ? "none" : describe(limit_bytes).data(),
                explain(cause, device));
}

OutOfMemory::OutOfMemory(std::size_t requested_bytes, std::size_t cap_bytes) {
  std::snprintf(message_, sizeof message_,
                "memstow: out of workspace: requested %s, with %s allowed for scratch and results.",
                describe(requested_bytes).data(), describe(cap_bytes).data());
}

}  // namespace memstow
