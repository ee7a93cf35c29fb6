#pragma once

#include "hooks/recorder/call.h"

namespace memstow::recorder {

// The byte with which this thread's new blocks on the CPU are filled, or -1 for none.
int& garbage_byte();

// The first call of each kind of op runs twice, to find what no schema says: results that differ
// from run to run or are partly uninitialized, and writes to small inputs.
class Trial {
 public:
  static constexpr std::uint64_t kAllFail = UINT64_MAX;
  static std::size_t kind_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);
  static std::uint64_t bit_of(Position result) {
    return std::uint64_t{1} << (result.index + result.item + 1) % 64;
  }

  // Make it before the first run.
  Trial(c10::ArrayRef<c10::IValue> arguments, std::vector<c10::Storage> inputs);
  Trial(const Trial&) = delete;
  ~Trial() { garbage_byte() = -1; }

  // Replaces the results on the stack by those of a second run, so that it takes no more memory.
  // That run is given the program's own arguments, and is as good as the first.
  // Returns the bits of the results that differ.
  std::uint64_t run_again(const Call& call, c10::DispatchKeySet keys, torch::jit::Stack& stack);

 private:
  std::vector<Checksum> checksums_of_inputs() const;

  torch::jit::Stack arguments_;
  const std::vector<c10::Storage> inputs_;
  const std::vector<Checksum> before_;
};

}  // namespace memstow::recorder
