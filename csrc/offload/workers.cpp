// The threads that read ahead and write behind.
#include <pthread.h>
#include <sys/mman.h>

#include <csignal>
#include <cstring>
#include <system_error>

#include "offload/pager.h"
#include "offload/pause.h"

namespace memstow::offload {
namespace {

// A disk is fastest with a few requests at once.
constexpr int kWorkers = 5;

}  // namespace

void Pager::start_thread(const char* name, void (Pager::*run)(Lock&)) {
  // The thread inherits a mask that blocks every signal, so the program's handlers never run on it.
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  const std::unique_ptr<sigset_t, void (*)(sigset_t*)> restore(
      &previous, [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); });
  threads_.emplace_back([this, name, run] {
    pthread_setname_np(pthread_self(), name);
    const Pause::Exemption exemption;
    Lock lock(mutex_);
    while (!is_stopping_) {
      try {
        (this->*run)(lock);
      } catch (const std::bad_alloc&) {
        if (!lock) lock.lock();
        for (auto& [data, piece] : pieces_) set_leaving(piece, false);
        disk_.fail(DiskError::kCannotWrite, ENOMEM);
      }
    }
  });
}

// Without workers, the threads that need room do the reading and writing themselves.
bool Pager::start_workers() {
  if (!settings_.has_threads || std::exchange(has_tried_workers_, true)) return has_workers_;
  try {
    for (int count = 0; count < kWorkers; ++count) {
      const bool reads = count % 2 == 0;
      start_thread(reads ? "memstow-read" : "memstow-write",
                   reads ? &Pager::read_in_background : &Pager::write_in_background);
      has_workers_ |= !reads;
    }
  } catch (const std::system_error&) {
  }
  return has_workers_;
}

void Pager::read_soon(const Piece& piece, bool is_urgent) {
  if (!start_workers()) return;
  reads_.insert(is_urgent ? reads_.begin() : reads_.end(), {piece.data, piece.serial});
  has_reads_.notify_one();
}

// Reading pages whose block has been freed meanwhile does no harm.
void Pager::read_in_background(Lock& lock) {
  has_reads_.wait(lock, [&] { return !reads_.empty() || is_stopping_; });
  if (is_stopping_) return;
  const Ticket ticket = reads_.front();
  reads_.pop_front();
  const auto find = [&]() -> Piece* {
    Piece* const piece = piece_at(ticket.data);
    const bool is_due = piece && piece->serial == ticket.number && piece->is_resident;
    return is_due && !piece->is_loaded ? piece : nullptr;
  };
  const Piece* const piece = find();
  if (!piece) return;
  const std::size_t bytes = piece->bytes;
  lock.unlock();
  const Clock::time_point start = Clock::now();
  const bool is_read = populate(ticket.data, bytes);
  const double seconds = seconds_since(start);
  lock.lock();
  disk_.reading.note(bytes, seconds);
  if (Piece* const same = find()) same->is_loaded = is_read;
}

void Pager::write_in_background(Lock& lock) {
  const auto has_work = [&] { return !writes_.empty() || is_stopping_; };
  has_writes_.wait(lock, has_work);
  if (is_stopping_) return;
  const Mapping buffer = Mapping::of_memory(nullptr, kMostPieceBytes);
  if (!buffer) throw std::bad_alloc();
  // The buffer is given back once there is a lull.
  while (has_writes_.wait_for(lock, std::chrono::seconds(2), has_work) && !is_stopping_) {
    write_batch(lock, buffer.data());
  }
}

// Writes copies of some pieces while the program goes on. Each piece keeps its memory until the
// disk has its copy, and leaves only if it still equals that copy.
void Pager::write_batch(Lock& lock, char* buffer) {
  struct Item {
    Ticket ticket;
    std::shared_ptr<Extent> extent;
    // Null for a shared piece, whose bytes are in the file already.
    const char* copy;
    int error = 0;
  };
  const auto find = [&](Ticket ticket) {
    Piece* const piece = piece_at(ticket.data);
    return piece && piece->ticket == ticket.number ? piece : nullptr;
  };
  const Clock::time_point start = Clock::now();
  std::vector<Item> items;
  std::size_t bytes = 0, copied_bytes = 0;
  for (; !writes_.empty(); writes_.pop_front()) {
    Piece* const piece = find(writes_.front());
    if (!piece) continue;
    if (bytes + piece->bytes > kMostPieceBytes) break;
    if (piece->backing == Backing::kShared) {
      madvise(piece->data, piece->bytes, MADV_DONTNEED);
      items.push_back({writes_.front(), piece->extent, nullptr});
    } else if (auto extent = mover_.take_extent(*piece, /*must_reach_disk=*/true)) {
      std::memcpy(buffer + bytes, piece->data, piece->bytes);
      items.push_back({writes_.front(), std::move(extent), buffer + bytes});
      copied_bytes += piece->bytes;
    } else {
      set_leaving(*piece, false);
    }
    bytes += piece->bytes;
  }
  if (!writes_.empty()) has_writes_.notify_one();
  lock.unlock();
  for (Item& item : items) {
    item.error = item.copy ? item.extent->write(item.copy, true) : item.extent->flush();
  }
  lock.lock();
  std::vector<Mover::Written> written;
  for (const Item& item : items) {
    if (item.error) {
      disk_.fail(DiskError::kCannotWrite, item.error);
      if (!item.copy) rescue(item.error);
    }
    Piece* const piece = item.error ? nullptr : find(item.ticket);
    if (piece && !item.copy) mover_.set_resident(*piece, false);
    // It may have come to need the other kind of file meanwhile.
    if (piece && item.copy && !(piece->needs_sharing && item.extent->file->is_direct())) {
      written.push_back({piece, item.extent, item.copy});
    }
  }
  std::erase_if(written, [](const Mover::Written& each) { return !each.piece->ticket; });
  mover_.commit(written);
  for (const Item& item : items) {
    if (Piece* const piece = find(item.ticket)) set_leaving(*piece, false);
  }
  disk_.bytes_written += copied_bytes;
  if (copied_bytes) disk_.writing.note(copied_bytes, seconds_since(start));
}

}  // namespace memstow::offload
