#pragma once

#include <atomic>
#include <cstddef>
#include <vector>

namespace memstow {

// A very large array whose chunks are allocated only where it is used. Entries never move.
// One thread at a time may call prepare(); find() is safe beside it.
template <typename Entry, std::size_t kChunkEntries>
class SparseTable {
 public:
  explicit SparseTable(std::size_t size) : chunks_(size / kChunkEntries + 1) {}

  ~SparseTable() {
    for (auto& chunk : chunks_) delete[] chunk.load();
  }

  // Makes entries [first, end) exist. May throw std::bad_alloc.
  void prepare(std::size_t first, std::size_t end) {
    for (std::size_t i = first / kChunkEntries; i * kChunkEntries < end; ++i) {
      if (!chunks_[i].load(std::memory_order_relaxed)) {
        chunks_[i].store(new Entry[kChunkEntries](), std::memory_order_release);
      }
    }
  }

  // Null if the entry was never prepared.
  Entry* find(std::size_t index) const {
    Entry* chunk = chunks_[index / kChunkEntries].load(std::memory_order_acquire);
    return chunk ? chunk + index % kChunkEntries : nullptr;
  }

  Entry& operator[](std::size_t index) const {
    return chunks_[index / kChunkEntries].load(std::memory_order_acquire)[index % kChunkEntries];
  }

  // Calls visit(first, end) for each stretch of prepared entries.
  template <typename Visit>
  void for_each_chunk(Visit visit) const {
    for (std::size_t i = 0; i < chunks_.size(); ++i) {
      if (chunks_[i].load(std::memory_order_relaxed)) {
        visit(i * kChunkEntries, (i + 1) * kChunkEntries);
      }
    }
  }

 private:
  std::vector<std::atomic<Entry*>> chunks_;
};

}  // namespace memstow
