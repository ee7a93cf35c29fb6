// Chooses what leaves memory: the pieces that stay unused longest for each second that they cost.
#include <algorithm>

#include "offload/pager.h"

namespace memstow::offload {
namespace {

// Other threads wait for no more than this many bytes at a time.
constexpr std::size_t kMostBytesInPause = 32 * MiB;

}  // namespace

// The room for what is on its way. Half is for reading ahead, and half for writing behind.
std::size_t Pager::window_bytes() const {
  return settings_.is_soft || !mover_.offloaded_bytes() ? 0 : std::min(limit() / 8, 128 * MiB);
}

// What large blocks leave for small ones, which cannot go to a file.
std::size_t Pager::slack_bytes() const {
  return settings_.is_soft || !mover_.offloaded_bytes() ? 0 : std::min(limit() / 128, 4 * MiB);
}

double Pager::price_of(const Piece& piece) const {
  return disk_.reading.seconds_per_byte() +
         piece.is_dirty() * (disk_.writing.seconds_per_byte() + disk_.pulling.seconds_per_byte());
}

MemstowOffer Pager::offer() {
  const Lock lock(mutex_);
  const double guess = disk_.reading.seconds_per_byte() + disk_.writing.seconds_per_byte();
  return {is_on_, limit(), slack_bytes() + is_cache_short_ * window_bytes() / 2,
          victim_price_ > 0 ? victim_price_ : guess};
}

bool Pager::make_room(std::size_t bytes) {
  Lock lock(mutex_);
  if (!is_on_) return false;
  if (bytes < kLeastBlockBytes) return make_room(lock, bytes, Reach::kInUse);
  return make_room(lock, bytes + slack_bytes(), Reach::kRecent);
}

bool Pager::make_room(Lock& lock, std::size_t bytes, Reach reach) {
  std::optional<Clock::time_point> start;
  bool fits = false;
  for (;;) {
    const std::size_t wanted = resident_bytes() + bytes;
    fits = wanted <= limit();
    // Writing behind starts early, so that the program need not wait for it.
    const std::size_t early = is_cache_short_ * window_bytes() / 2;
    const std::size_t needed = subtract_or_zero(wanted, limit() + leaving_bytes_);
    const std::size_t spare = subtract_or_zero(wanted + early, limit() + leaving_bytes_) - needed;
    if (fits && (!spare || order_.now() < next_read_ahead_)) break;
    if (!start) start = Clock::now();
    const bool is_short_of_room = wanted > room_bytes_ + leaving_bytes_;
    const std::size_t batch = std::min(limit() / 64, 16 * MiB);
    const Demand demand{needed, spare + batch,
                        settings_.is_soft && !is_short_of_room ? Reach::kIdle : reach};
    const bool has_evicted = (needed || spare) && evict(demand);
    if (fits) {
      if (!has_evicted) next_read_ahead_ = order_.now() + UseOrder::kRecentOps / 2;
      break;
    }
    if (resident_bytes() + bytes <= limit()) continue;
    if (leaving_bytes_) {
      has_written_.wait(lock);
      if (!is_on_) return true;
    } else if (!has_evicted) {
      break;
    }
  }
  if (!fits && settings_.is_soft) {
    soft_limit_bytes_ = std::max(soft_limit_bytes_, resident_bytes() + bytes);
    fits = soft_limit_bytes_ <= room_bytes_;
  }
  if (start) waited_seconds_ += seconds_since(*start);
  return fits;
}

Pieces Pager::choose_victims(const Demand& demand) {
  struct Candidate {
    Reach reach;
    double worth;
    Piece* piece;
  };
  std::vector<Candidate> candidates;
  const bool can_write = mover_.can_write();
  for (auto& [data, piece] : pieces_) {
    if (!piece.is_resident || piece.ticket || (piece.is_dirty() && !can_write)) continue;
    const std::uint64_t age = order_.age(piece), distance = order_.distance(piece);
    const Reach reach = age == 0 && running_ops_ && !piece.is_awaited ? Reach::kInUse
                        : !order_.is_idle(piece)                      ? Reach::kRecent
                                                                      : Reach::kIdle;
    if (reach > (demand.bytes ? demand.reach : Reach::kIdle)) continue;
    if (distance < demand.least_distance) continue;
    candidates.push_back({reach, static_cast<double>(distance + 1) / price_of(piece), &piece});
  }
  const auto is_worse = [](const Candidate& one, const Candidate& other) {
    if (one.reach != other.reach) return one.reach > other.reach;
    // Of one block, the end goes first, since ops come to it last.
    return one.worth != other.worth ? one.worth < other.worth
                                    : one.piece->serial < other.piece->serial;
  };
  std::ranges::make_heap(candidates, is_worse);
  Pieces victims;
  for (std::size_t total = 0; !candidates.empty(); candidates.pop_back()) {
    std::ranges::pop_heap(candidates, is_worse);
    const Candidate& best = candidates.back();
    if (total >= demand.bytes + demand.spare_bytes * (best.reach == Reach::kIdle)) break;
    if (mover_.is_registered_with_gpu(*best.piece)) continue;
    // The op that is running may be writing to it.
    best.piece->needs_sharing |= best.reach == Reach::kInUse;
    best.piece->was_read_in_vain = best.piece->is_awaited;
    if (best.piece->is_awaited) trust_ /= 2;
    victims.push_back(best.piece);
    total += best.piece->bytes;
  }
  return victims;
}

// Returns how many pieces have left, are leaving, or have turned out to need a write first.
std::size_t Pager::evict(const Demand& demand) {
  const Pieces victims = choose_victims(demand);
  if (victims.empty()) return 0;
  victim_price_ = price_of(*victims.back());
  if (!mover_.offloaded_bytes()) wakes_watcher_.notify_one();
  Pieces clean, dirty;
  std::size_t dirty_bytes = 0;
  for (Piece* const piece : victims) {
    const bool is_shared = piece->backing == Backing::kShared;
    if (!piece->is_dirty() || (is_shared && !(is_cache_short_ && start_workers()))) {
      clean.push_back(piece);
    } else if (is_cache_short_ && start_workers() &&
               (is_shared || (!piece->is_in_file() && !piece->is_changed && order_.age(*piece) &&
                              !mover_.is_blank(*piece)))) {
      set_leaving(*piece, true);
    } else {
      dirty.push_back(piece);
      if ((dirty_bytes += piece->bytes) < kMostBytesInPause) continue;
      mover_.write_out(std::exchange(dirty, {}), is_cache_short_);
      dirty_bytes = 0;
    }
  }
  mover_.write_out(dirty, is_cache_short_);
  mover_.release(clean, is_cache_short_);
  const auto is_on_its_way = [](const Piece* piece) {
    return !piece->is_resident || piece->ticket;
  };
  return std::size_t(std::ranges::count_if(victims, is_on_its_way) +
                     std::ranges::count_if(clean, &Piece::is_changed));
}

void Pager::set_leaving(Piece& piece, bool is_leaving) {
  if (is_leaving == bool(piece.ticket)) return;
  if (is_leaving) {
    writes_.push_back({piece.data, ++last_ticket_});
    piece.ticket = last_ticket_;
    leaving_bytes_ += piece.bytes;
    has_writes_.notify_one();
  } else {
    piece.ticket = 0;
    leaving_bytes_ -= piece.bytes;
    has_written_.notify_all();
  }
}

}  // namespace memstow::offload
