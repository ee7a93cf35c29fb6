#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <mutex>

namespace memstow::recorder {

// Pinned main memory for an accelerator's offloaded storages. Thread-safe, and never destroyed.
//
// PyTorch rounds each pinned block up to a power of two. So this takes few blocks of such sizes,
// and divides them itself.
class Homes {
 public:
  // Null if that would pin more than `most_bytes` in all. The home is free again when its last
  // owner has gone, which needs no other lock.
  std::shared_ptr<char> take(std::size_t bytes, std::size_t most_bytes);
  // Returns the blocks that have no home in them to PyTorch.
  void release_unused();
  std::size_t pinned_bytes();

 private:
  struct Chunk {
    at::Tensor memory;
    // The size of each free part, by its offset.
    std::map<std::size_t, std::size_t> gaps;
  };

  std::shared_ptr<char> take_from(const std::shared_ptr<Chunk>& chunk, std::size_t bytes);
  void give_back(Chunk& chunk, std::size_t offset, std::size_t bytes);

  std::mutex mutex_;
  std::vector<std::shared_ptr<Chunk>> chunks_;
  std::size_t pinned_bytes_ = 0;
};

}  // namespace memstow::recorder
