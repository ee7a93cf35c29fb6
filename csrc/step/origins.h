#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

namespace memstow::step {

// A function that returns the calling thread's source line. It runs inside an allocation.
using OriginReader = std::string (*)();

// Gives each source line that allocates a number. 0 means unknown. Not thread-safe.
class Origins {
 public:
  std::uint32_t number_of(const std::string& place) {
    if (const auto known = numbers_.find(place); known != numbers_.end()) return known->second;
    if (places_.size() == kMaxPlaces) return 0;
    places_.push_back(place);
    return numbers_[place] = static_cast<std::uint32_t>(places_.size() - 1);
  }
  const std::vector<std::string>& places() const { return places_; }

 private:
  static constexpr std::size_t kMaxPlaces = 1 << 16;

  std::vector<std::string> places_{""};
  std::unordered_map<std::string, std::uint32_t> numbers_{{"", 0}};
};

}  // namespace memstow::step
