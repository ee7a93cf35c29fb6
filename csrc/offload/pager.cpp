#include "offload/pager.h"

#include <fcntl.h>

#include <cstring>

#include "offload/pause.h"

namespace memstow::offload {

Pager::Pager(DeviceAllocator& allocator, const MakeMover& make_mover)
    : allocator_(allocator),
      heap_(allocator.heap()),
      own_mover_(make_mover ? make_mover(heap_, disk_) : std::make_unique<Mover>(heap_, disk_)) {
  watch_forks(*this);
}

Pager::~Pager() {
  stop_watching_forks(*this);
  {
    const Lock lock(mutex_);
    is_stopping_ = true;
  }
  for (auto* const each : {&has_reads_, &has_writes_, &wakes_watcher_}) each->notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Pager::start(Settings settings) {
  // Opening a library takes the loader's lock, which must not come after this one.
  static const cuda::Driver* const driver = cuda::find_driver();
  Lock lock(mutex_);
  mover_.driver = driver;
  const bool is_new = !is_on_ || settings.is_soft != settings_.is_soft;
  disk_.set_folders(settings.folders);
  settings_ = std::move(settings);
  if (!is_new) return;
  soft_limit_bytes_ = 0;
  if (threads_.empty() && settings_.has_threads) start_thread("memstow-watch", &Pager::watch);
  read_room(lock);
  for (auto& [data, block] : blocks_) {
    if (!block.has_pieces) cut_resident(static_cast<char*>(data), block);
  }
  is_on_ = true;
  peak_total_bytes_ = 0;
  wakes_watcher_.notify_one();
}

void Pager::stop(bool brings_back) {
  Lock lock(mutex_);
  if (brings_back && mover_.pieces_in_files()) read_room(lock);
  is_on_ = false;
  Pieces in_files;
  for (auto& [data, piece] : pieces_) {
    set_leaving(piece, false);
    if (brings_back && piece.is_in_file()) in_files.push_back(&piece);
  }
  bring_back(in_files);
}

void Pager::bring_back(const Pieces& pieces) {
  for (Piece* const piece : pieces) {
    if (!piece->is_resident && resident_bytes() + piece->bytes > room_bytes_) continue;
    piece->extent ? mover_.pull({piece}) : mover_.set_resident(*piece, true);
  }
}

std::size_t Pager::limit() const {
  return std::min(settings_.is_soft ? soft_limit_bytes_ : settings_.limit_bytes, room_bytes_);
}

void Pager::cut_resident(char* data, Block& block) {
  cut(data, block, [](Piece&) { return true; });
}

void Pager::note_total() {
  peak_total_bytes_ = std::max(peak_total_bytes_, resident_bytes() + mover_.offloaded_bytes());
}

void* Pager::allocate(Kind kind, Request request, Source source) {
  Lock lock(mutex_);
  if (is_on_) {
    // Only the heap can lend its addresses to a file.
    kind = Kind::kHeap;
    if (!running_ops_) order_.begin_op();
    if (!make_room(lock, request.bytes + slack_bytes(), Reach::kRecent) &&
        request.bytes + slack_bytes() > free_bytes()) {
      if (void* const block = allocate_in_file(lock, request, source)) return block;
    }
  }
  // The allocator's observers may wait for Python, so this lock is let go.
  promised_bytes_ += request.bytes;
  lock.unlock();
  void* block = nullptr;
  try {
    block = allocator_.allocate(kind, request, source);
  } catch (const OutOfMemory&) {
    lock.lock();
    promised_bytes_ -= request.bytes;
    if ((is_on_ || has_paging_parent_) && (block = allocate_in_file(lock, request, source)))
      return block;
    throw;
  } catch (...) {
    lock.lock();
    promised_bytes_ -= request.bytes;
    throw;
  }
  lock.lock();
  promised_bytes_ -= request.bytes;
  if (kind != Kind::kHeap) return block;
  try {
    Block& known = blocks_[block] = {request.bytes, Origin::kHeap, source == Source::kNumpy};
    if (is_on_) cut_resident(static_cast<char*>(block), known), note_total();
  } catch (const std::bad_alloc&) {
    // What it has no record of stays resident.
  }
  return block;
}

// The block's first pieces get what room there is. Returns null if the disk has failed.
void* Pager::allocate_in_file(Lock& lock, Request request, Source source) {
  if (disk_.has_error()) return nullptr;
  request.use = Use::kInFile;
  lock.unlock();
  char* const data = static_cast<char*>(allocator_.allocate(Kind::kHeap, request, source));
  lock.lock();
  std::size_t room =
      std::min(subtract_or_zero(free_bytes(), slack_bytes()), heap_.growth_allowed());
  bool has_failed = false;
  Block& block = blocks_[data] = {request.bytes, Origin::kHeap, source == Source::kNumpy};
  cut(data, block, [&](Piece& piece) {
    if (piece.bytes <= room) {
      room -= piece.bytes;
      mover_.start_in_memory(piece);
    } else {
      room = 0;
      has_failed = !mover_.start_in_file(piece);
      waited_seconds_ += price_of(piece) * static_cast<double>(piece.bytes);
    }
    return !has_failed;
  });
  note_total();
  wakes_watcher_.notify_one();
  if (!has_failed) return data;
  forget_locked(data);
  lock.unlock();
  allocator_.deallocate(data);
  lock.lock();
  return nullptr;
}

void* Pager::reallocate(Kind kind, void* block, Request request, Source source) {
  Lock lock(mutex_);
  const auto found = blocks_.find(block);
  const bool is_known = found != blocks_.end();
  if (is_known ? !found->second.has_pieces : !is_on_ || request.bytes < kLeastBlockBytes) {
    if (is_known) blocks_.erase(found);
    lock.unlock();
    void* const result = allocator_.reallocate(kind, block, request);
    lock.lock();
    if (result && heap_.covers(result) && request.bytes >= kLeastBlockBytes) {
      blocks_[result] = {allocator_.size_of(result), Origin::kHeap, source == Source::kNumpy};
    }
    return result;
  }
  lock.unlock();
  const std::size_t old_bytes = allocator_.size_of(block);
  if (!old_bytes) return nullptr;
  void* const result = request.bytes >= kLeastBlockBytes
                           ? allocate(kind, request, source)
                           : allocator_.allocate(kind, request, source);
  std::memcpy(result, block, std::min(old_bytes, request.bytes));
  forget(block);
  allocator_.deallocate(block);
  return result;
}

void Pager::forget(void* block) noexcept {
  const Lock lock(mutex_);
  forget_locked(block);
}

void Pager::forget_locked(void* data) noexcept {
  const auto found = blocks_.find(data);
  if (found == blocks_.end()) return;
  const Block block = found->second;
  blocks_.erase(found);
  char* const first = static_cast<char*>(data);
  std::size_t edge_bytes = block.bytes;
  for (auto each = pieces_.lower_bound(first);
       each != pieces_.end() && each->first < first + block.bytes; each = pieces_.erase(each)) {
    Piece& piece = each->second;
    set_leaving(piece, false);
    order_.remove(piece);
    mover_.remove(piece);
    edge_bytes -= piece.bytes;
  }
  if (block.origin != Origin::kHeap) heap_.count_outside(-static_cast<std::int64_t>(edge_bytes));
}

bool Pager::adopt(void* address, std::size_t bytes, bool is_mapped) {
  char* const data = static_cast<char*>(address);
  if (bytes < kLeastBlockBytes || heap_.covers(data)) return false;
  const std::vector<FileMapping> mappings = is_mapped ? read_file_mappings() : decltype(mappings){};
  const FileMapping* const mapping = mapping_at(mappings, data);
  const auto first = reinterpret_cast<std::uintptr_t>(data);
  if (is_mapped &&
      !(mapping && mapping->is_private_and_writable && first + bytes <= mapping->end)) {
    return false;
  }
  Lock lock(mutex_);
  if (!is_on_ || blocks_.contains(data) || !pieces_in(data, bytes).empty()) return false;
  // This descriptor only takes advice, so it does no harm if the path now leads elsewhere.
  std::shared_ptr<Descriptor> source = mapping ? sources_[mapping->path].lock() : nullptr;
  if (mapping && !source) {
    const int flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY;
    sources_[mapping->path] = source =
        std::make_shared<Descriptor>(open(mapping->path.c_str(), flags));
  }
  std::size_t edge_bytes = bytes;
  Block& block = blocks_[data] = {bytes, is_mapped ? Origin::kMapped : Origin::kMalloc, false};
  cut(data, block, [&](Piece& piece) {
    piece.backing = is_mapped ? Backing::kPrivate : Backing::kMemory;
    if (mapping) {
      piece.source = source;
      piece.source_offset =
          mapping->offset + (first - mapping->first) + std::size_t(piece.data - data);
      piece.is_resident = piece.bytes + slack_bytes() <= free_bytes();
      piece.is_loaded = false;
    }
    edge_bytes -= piece.bytes;
    mover_.add(piece);
    return true;
  });
  heap_.count_outside(static_cast<std::int64_t>(edge_bytes));
  note_total();
  wakes_watcher_.notify_one();
  return true;
}

bool Pager::knows(void* block) {
  const Lock lock(mutex_);
  return blocks_.contains(block);
}

Pieces Pager::pieces_in(const void* data, std::size_t bytes) {
  char* const first = static_cast<char*>(const_cast<void*>(data));
  auto each = pieces_.upper_bound(first);
  if (each != pieces_.begin() && std::prev(each)->first + std::prev(each)->second.bytes > first) {
    --each;
  }
  Pieces found;
  for (; each != pieces_.end() && each->first < first + bytes; ++each)
    found.push_back(&each->second);
  return found;
}

Piece* Pager::piece_at(char* data) {
  const auto found = pieces_.find(data);
  return found == pieces_.end() ? nullptr : &found->second;
}

std::size_t Pager::offloaded_bytes(const void* data, std::size_t bytes) {
  const Lock lock(mutex_);
  std::size_t total = 0;
  if (!mover_.offloaded_bytes()) return 0;
  for (const Piece* const piece : pieces_in(data, bytes))
    total += piece->bytes * !piece->is_resident;
  return total;
}

Pager::Figures Pager::figures() {
  const Lock lock(mutex_);
  return {limit(),           mover_.offloaded_bytes(), mover_.peak_offloaded_bytes(),
          peak_total_bytes_, disk_.bytes_read,         disk_.bytes_written,
          waited_seconds_};
}

std::optional<DiskError> Pager::take_error() {
  const Lock lock(mutex_);
  // What a failing disk has left resident was not in use.
  if (disk_.has_error()) soft_limit_bytes_ = 0;
  return disk_.take_error();
}

void Pager::before_fork() noexcept {
  mutex_.lock();
  if (is_on_) {
    // The child keeps the pages that this process goes on to replace. A file's take no room.
    const std::size_t spare =
        subtract_or_zero(room_bytes_ + mover_.cached_bytes(), resident_bytes());
    std::size_t in_memory = 0;
    for (const auto& [data, piece] : pieces_) in_memory += piece.bytes * !piece.is_in_file();
    for (auto& [data, piece] : pieces_) {
      if (!mover_.offloaded_bytes() || in_memory <= spare || !mover_.can_write()) break;
      if (piece.is_in_file()) continue;
      set_leaving(piece, false);
      mover_.write_out({&piece}, /*must_reach_disk=*/true);
      in_memory -= piece.bytes;
    }
  }
  if (mover_.has_shared_pieces()) {
    for (auto& [data, piece] : pieces_) set_leaving(piece, false), mover_.freeze(piece);
  }
  disk_.before_fork(is_on_);
}

void Pager::after_fork_in_parent() noexcept {
  disk_.after_fork_in_parent();
  mutex_.unlock();
}

// The child has none of the threads, and some of them were waiting on these.
void Pager::after_fork_in_child() noexcept {
  for (auto* const each : {&has_reads_, &has_writes_, &has_written_, &wakes_watcher_}) {
    new (each) std::condition_variable;
  }
  new (&threads_) decltype(threads_);
  Pause::forget_exemptions_after_fork();
  disk_.after_fork_in_child();
  mover_.after_fork_in_child();
  if (leaving_bytes_) {
    for (auto& [data, piece] : pieces_) set_leaving(piece, false);
  }
  reads_.clear(), writes_.clear();
  // They are closed now, before a daemon can have reused their descriptors.
  if (!sources_.empty()) {
    for (auto& [data, piece] : pieces_) piece.source = nullptr;
  }
  has_paging_parent_ |= is_on_;
  is_on_ = has_tried_workers_ = has_workers_ = false;
  running_ops_ = own_running_ops_;
  promised_bytes_ = 0, waited_seconds_ = 0;
  mutex_.unlock();
}

}  // namespace memstow::offload
