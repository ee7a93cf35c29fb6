#include "hooks/recorder/homes.h"

#include <ATen/ops/empty.h>

#include "hooks/recorder/tensors.h"

namespace memstow::recorder {
namespace {

// That of the device's own blocks. Kernels choose their path, and so their rounding, by it.
constexpr std::size_t kHomeAlignment = 512;
constexpr std::size_t kLeastChunkBytes = 1 << 20, kUsualMostChunkBytes = 1 << 30;

}  // namespace

std::shared_ptr<char> Homes::take(std::size_t bytes, std::size_t most_bytes) {
  bytes = (bytes + kHomeAlignment - 1) / kHomeAlignment * kHomeAlignment;
  const std::lock_guard lock(mutex_);
  for (const std::shared_ptr<Chunk>& chunk : chunks_) {
    if (std::shared_ptr<char> home = take_from(chunk, bytes)) return home;
  }
  // A chunk holds several such homes, so that little of its end is left over.
  const std::size_t wanted = std::min(std::max(8 * bytes, pinned_bytes_ / 8), kUsualMostChunkBytes);
  std::size_t size = kLeastChunkBytes;
  while (size < bytes || (size < wanted && pinned_bytes_ + 2 * size <= most_bytes)) size *= 2;
  if (pinned_bytes_ + size > most_bytes) return nullptr;
  const auto chunk = std::make_shared<Chunk>();
  try {
    const OwnOps own;
    const auto options = at::TensorOptions(at::kCPU).dtype(at::kByte).pinned_memory(true);
    chunk->memory = at::empty({static_cast<std::int64_t>(size)}, options);
  } catch (const c10::Error&) {
    return nullptr;
  }
  chunk->gaps = {{0, size}};
  pinned_bytes_ += size;
  return take_from(chunks_.emplace_back(chunk), bytes);
}

std::shared_ptr<char> Homes::take_from(const std::shared_ptr<Chunk>& chunk, std::size_t bytes) {
  const auto gap = std::find_if(chunk->gaps.begin(), chunk->gaps.end(),
                                [&](const auto& each) { return each.second >= bytes; });
  if (gap == chunk->gaps.end()) return nullptr;
  const std::size_t offset = gap->first;
  if (gap->second > bytes) chunk->gaps.emplace(offset + bytes, gap->second - bytes);
  chunk->gaps.erase(gap);
  return {static_cast<char*>(chunk->memory.data_ptr()) + offset,
          [this, chunk, offset, bytes](char*) { give_back(*chunk, offset, bytes); }};
}

void Homes::give_back(Chunk& chunk, std::size_t offset, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  auto gap = chunk.gaps.emplace(offset, bytes).first;
  if (gap != chunk.gaps.begin() && std::prev(gap)->first + std::prev(gap)->second == offset) --gap;
  for (auto next = std::next(gap);
       next != chunk.gaps.end() && gap->first + gap->second == next->first;
       next = chunk.gaps.erase(next)) {
    gap->second += next->second;
  }
}

void Homes::release_unused() {
  const std::lock_guard lock(mutex_);
  for (auto chunk = chunks_.begin(); chunk != chunks_.end();) {
    const bool is_unused = chunk->use_count() == 1;
    if (is_unused) pinned_bytes_ -= (*chunk)->memory.nbytes();
    chunk = is_unused ? chunks_.erase(chunk) : std::next(chunk);
  }
}

std::size_t Homes::pinned_bytes() {
  const std::lock_guard lock(mutex_);
  return pinned_bytes_;
}

}  // namespace memstow::recorder
