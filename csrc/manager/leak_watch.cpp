#include "manager/leak_watch.h"

#include <algorithm>

namespace memstow {

std::uint64_t LeakWatch::open(step::OriginReader read_origin) {
  const std::lock_guard lock(mutex_);
  read_origin_ = read_origin;
  ++open_checks_;
  running_.set(true);
  return now_;
}

void LeakWatch::close() noexcept {
  const std::lock_guard lock(mutex_);
  if (--open_checks_ > 0) return;
  running_.set(false);
  decltype(live_)().swap(live_);
  has_lost_record_ = false;
}

std::vector<LeakWatch::Survivor> LeakWatch::survivors_since(std::uint64_t moment) {
  const std::lock_guard lock(mutex_);
  if (has_lost_record_) throw std::bad_alloc();
  std::vector<Record> records;
  for (const auto& [block, record] : live_) {
    if (record.moment >= moment) records.push_back(record);
  }
  std::ranges::sort(records, {}, &Record::moment);
  std::vector<Survivor> survivors;
  for (const Record& record : records) {
    survivors.push_back({record.bytes, record.source, origins_.places()[record.origin]});
  }
  return survivors;
}

void LeakWatch::count_allocation(void* block, std::size_t bytes, Source source) noexcept try {
  const step::OriginReader read_origin = read_origin_;
  const std::string place = read_origin ? read_origin() : "";
  const std::lock_guard lock(mutex_);
  if (is_running()) live_[block] = {now_++, bytes, origins_.number_of(place), source};
} catch (const std::bad_alloc&) {
  has_lost_record_ = true;
}

LeakWatch::SuspendedRecord LeakWatch::suspend(void* block) noexcept {
  if (!is_running()) return std::nullopt;
  const std::lock_guard lock(mutex_);
  const auto entry = live_.extract(block);
  return entry ? SuspendedRecord(entry.mapped()) : std::nullopt;
}

void LeakWatch::resume(SuspendedRecord record, void* block, std::size_t bytes) noexcept try {
  if (!record) return;
  record->bytes = bytes;
  const std::lock_guard lock(mutex_);
  if (is_running()) live_[block] = *record;
} catch (const std::bad_alloc&) {
  has_lost_record_ = true;
}

void LeakWatch::count_free(void* block) noexcept {
  const std::lock_guard lock(mutex_);
  live_.erase(block);
}

}  // namespace memstow
