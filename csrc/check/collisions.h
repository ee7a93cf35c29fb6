#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace memstow {

// Finds up to `most` pairs of buffers that overlap in both time and address. There are none if and
// only if the placement is valid. Lifetimes are [lower, upper); sizes and offsets are not negative.
// This checks the packer, so it shares no code with it.
std::vector<std::pair<std::size_t, std::size_t>> find_collisions(
    const std::vector<std::int64_t>& sizes, const std::vector<std::int64_t>& lowers,
    const std::vector<std::int64_t>& uppers, const std::vector<std::int64_t>& offsets,
    std::size_t most);

}  // namespace memstow
