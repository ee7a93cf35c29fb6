#include "hooks/recorder/tensors.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/sum.h>
#include <c10/core/DeviceGuard.h>

#include <atomic>
#include <cmath>
#include <cstring>

// PyTorch has this from 2.10. Its own parallel loop is inline, and would need OpenMP's flags.
extern "C" __attribute__((weak)) std::int32_t torch_parallel_for(
    std::int64_t begin, std::int64_t end, std::int64_t grain,
    void (*body)(std::int64_t, std::int64_t, void*), void* context);

namespace memstow::recorder {
namespace {

constexpr std::size_t kAlignment = 64, kPieceBytes = 128 * 1024;

std::uint64_t mixed(std::uint64_t word) {
  word = (word ^ (word >> 30)) * 0xbf58476d1ce4e5b9;
  word = (word ^ (word >> 27)) * 0x94d049bb133111eb;
  return word ^ (word >> 31);
}

// Fletcher's two running sums, in eight lanes. The second makes the order of the words count.
#if defined(__x86_64__)
__attribute__((target_clones("avx2", "default")))
#endif
std::uint64_t hash_piece(const char* bytes, std::size_t size, std::uint64_t seed) {
  using Lanes = std::uint64_t __attribute__((vector_size(32)));
  Lanes sum0{}, sum1{}, weighted0{}, weighted1{};
  char last[64] = {};
  std::memcpy(last, bytes + size / 64 * 64, size % 64);
  for (std::size_t start = 0; start < size; start += 64) {
    const char* const line = start + 64 <= size ? bytes + start : last;
    Lanes words0, words1;
    std::memcpy(&words0, line, 32);
    std::memcpy(&words1, line + 32, 32);
    // Without the shift, an even number of flipped sign bits would cancel.
    weighted0 += sum0 += words0 ^ (words0 >> 29);
    weighted1 += sum1 += words1 ^ (words1 >> 29);
  }
  for (int lane = 0; lane < 4; ++lane) {
    seed = mixed(mixed(seed + sum0[lane]) + weighted0[lane]);
    seed = mixed(mixed(seed + sum1[lane]) + weighted1[lane]);
  }
  return seed;
}

std::uint64_t hash_on_host(const c10::Storage& storage) {
  struct Work {
    const char* bytes;
    std::size_t size;
    std::atomic<std::uint64_t> total;
  } work{static_cast<const char*>(storage.data()), storage.nbytes(), 0};
  const auto body = [](std::int64_t first, std::int64_t end, void* context) {
    Work& shared = *static_cast<Work*>(context);
    for (auto piece = static_cast<std::size_t>(first); piece < std::size_t(end); ++piece) {
      const std::size_t start = piece * kPieceBytes;
      shared.total +=
          hash_piece(shared.bytes + start, std::min(kPieceBytes, shared.size - start), piece);
    }
  };
  const auto pieces = static_cast<std::int64_t>((work.size + kPieceBytes - 1) / kPieceBytes);
  if (pieces >= 8 && torch_parallel_for) {
    TORCH_CHECK(torch_parallel_for(0, pieces, 4, body, &work) == 0, "memstow: a checksum failed");
  } else {
    body(0, pieces, &work);
  }
  return work.total;
}

// The sums of the rows and of the columns of a square of words, and the bytes that are left over.
at::Tensor sums_on_device(const c10::Storage& storage) {
  const OwnOps own;
  const auto size = static_cast<std::int64_t>(storage.nbytes());
  // With an odd width, flipping every sign bit changes each row's sum.
  const std::int64_t width = static_cast<std::int64_t>(std::sqrt(size / 8)) | 1;
  const std::int64_t rows = size / 8 / width, left = size - 8 * rows * width;
  const c10::Storage sums = new_storage(storage.device(), 8 * (rows + width) + left);
  const at::Tensor square = Geometry({rows, width}, {width, 1}, 0, at::kLong).over(storage);
  at::Tensor of_rows = Geometry({rows}, {1}, 0, at::kLong).over(sums);
  at::Tensor of_columns = Geometry({width}, {1}, rows, at::kLong).over(sums);
  at::sum_out(of_rows, square, 1);
  at::sum_out(of_columns, square, 0);
  if (left) as_bytes(sums, 8 * (rows + width)).copy_(as_bytes(storage, size - left));
  return as_bytes(sums);
}

}  // namespace

at::Tensor as_bytes(const c10::Storage& storage, std::int64_t start) {
  const auto size = static_cast<std::int64_t>(storage.nbytes()) - start;
  return Geometry({size}, {1}, start, at::kByte).over(storage);
}

c10::Storage new_storage(c10::Device device, std::size_t bytes) {
  const OwnOps own;
  const auto options = at::TensorOptions(device).dtype(at::kByte);
  return at::empty({static_cast<std::int64_t>(bytes)}, options).storage();
}

c10::Storage copy_of(const c10::Storage& storage) {
  const std::size_t size = storage.nbytes();
  const std::size_t skew = reinterpret_cast<std::uintptr_t>(storage.data()) % kAlignment;
  const c10::Storage copy = new_storage(storage.device(), size + skew);
  if (skew) {
    c10::DataPtr& block = copy.mutable_data_ptr();
    char* const start = static_cast<char*>(block.get()) + skew;
    const c10::DeleterFnPtr deleter = block.get_deleter();
    copy.set_data_ptr_noswap({start, block.release_context(), deleter, storage.device()});
    copy.set_nbytes(size);
  }
  if (!size) return copy;
  if (storage.device().is_cpu()) {
    std::memcpy(copy.mutable_data(), storage.data(), size);
  } else {
    // This may run inside the storage's own write barrier, which an op on it would set off again.
    const OwnOps own;
    as_bytes(copy).copy_(as_bytes(storage_over(*storage.unsafeGetStorageImpl())));
  }
  return copy;
}

Checksum::Checksum(const c10::Storage& storage) {
  if (storage.device().is_cpu()) {
    hash_ = hash_on_host(storage);
  } else {
    sums_ = sums_on_device(storage);
  }
}

bool Checksum::operator==(const Checksum& other) const {
  const OwnOps own;
  return sums_.defined() ? sums_.equal(other.sums_) : hash_ == other.hash_;
}

void Checksum::note_difference(const Checksum& other, at::Tensor& flag) const {
  const OwnOps own;
  const at::Tensor differs = sums_.ne(other.sums_).any();
  flag = flag.defined() ? flag.logical_or_(differs) : differs;
}

}  // namespace memstow::recorder
