#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

// The record of a forward pass: which op made each value, and what it cost. It knows no framework.
//
//   Storage --> Value <--results-- Op --inputs--> Value <-- Storage
//
// A storage has one value at a time, and each write gives it a new one. A value lives while a
// storage has it or an op reads it, and an op lives while one of its results does. A value that an
// op reads can always be had again: it has a maker, or else the tape holds its storage.
namespace memstow::tape {

struct Op;
struct Value;

// Where in the program something happened. The tape only passes it on.
using Place = std::int64_t;

// An input this small is copied if its bytes could change unseen, or if its op writes to it.
inline constexpr std::size_t kMostCopiedBytes = 16 * 1024;

// Why a value has no maker. The numbers are those of `REASONS` in recompute/recorder.py.
enum class Reason : std::uint8_t {
  kOlder,
  kRawKernel,
  kNondeterministic,
  kOwnGenerator,
  kCommunication,
  kOtherStream,
  kUnwatchedInput,
  kFailedCheck,
  kUnrecordable,
  kUnfilled,
  kNotWorthIt,
};

// A block of bytes that tensors share.
class Storage {
 public:
  virtual ~Storage() = default;

  virtual bool is_alive() const = 0;
  // Whether anything but autograd's slots and the tape can reach the bytes.
  virtual bool is_shared() const = 0;
  // Whether dropping it would free nothing.
  virtual bool is_offloaded() const { return false; }
  // Takes or gives up the tape's own reference.
  virtual void set_held(bool is_now_held) = 0;
  // Takes a checksum of the bytes, and frees them.
  virtual void drop() = 0;
  // A new storage with the same bytes.
  virtual std::shared_ptr<Storage> copy() = 0;
  // Called when the tape stops following it.
  virtual void leave() = 0;

  bool is_wanted() const { return is_held || !saves.empty(); }

  Value* value = nullptr;
  // For each of autograd's slots that holds it, Tape::saved_bytes() at the time. Ascending.
  std::vector<std::uint64_t> saves;
  bool is_held = false;
  bool is_dropped = false;
  // Whether the backward pass has come to it.
  bool is_reached = false;
  // A copy that may be given up if nothing else makes room.
  bool is_expendable = false;
  // What eviction found when it last looked. It looks again before it drops.
  double own_seconds = 0, segment_seconds = 0;
  std::size_t segment_bytes = 0;

 private:
  friend class Tape;
  std::size_t index_ = 0, counted_bytes_ = 0;
};

struct Value {
  // Whether the bytes are there, and will be until the backward pass is done with them.
  bool stays() const { return storage && !storage->is_dropped && storage->is_wanted(); }

  std::size_t bytes = 0;
  Storage* storage = nullptr;
  Op* maker = nullptr;
  std::vector<Op*> readers;
  Reason reason = Reason::kOlder;
  Place place = 0;
  // How many ops lie between it and the last saved value.
  std::uint32_t depth = 0;
  // Whether it is read again long after its first use, as a residual stream is. The tape holds
  // such a value even if autograd does not, since much else would be recomputed through it.
  bool is_long_lived = false;
  double first_read_seconds = 0;
  std::uint64_t last_read_bytes = 0;
  std::uint64_t visit = 0;
  std::size_t number = 0;
};

struct Op {
  // What the framework needs to run it again.
  std::shared_ptr<const void> call;
  std::vector<Value*> inputs;
  // Null where a result has died, or has no use for its maker.
  std::vector<Value*> results;
  double seconds = 0;
  std::size_t result_bytes = 0;
  Place place = 0;
  std::uint64_t order = 0, visit = 0;
  // How often it has been recomputed since the trim with this number.
  std::uint32_t times_recomputed = 0, trim = 0;
};

// The ops that bring a dropped storage back. It holds no pointer into the tape, which may change
// while the ops run.
struct Plan {
  static constexpr std::size_t kUnused = SIZE_MAX;
  struct Variable {
    // Where the value is, or where it belongs if it is dropped. Null for a temporary.
    std::shared_ptr<Storage> storage;
    std::size_t bytes = 0;
    bool is_given = false;
    std::size_t uses = 0;
  };
  struct Step {
    std::shared_ptr<const void> call;
    std::vector<std::size_t> inputs, results;
    double seconds;
    Place place;
    std::uint32_t times_recomputed;
  };
  std::vector<Variable> variables;
  std::vector<Step> steps;
};

// Not thread-safe.
class Tape {
 public:
  Tape() = default;
  Tape(const Tape&) = delete;
  ~Tape();

  // Starts to follow a storage, whose value has no maker yet.
  void add(std::shared_ptr<Storage> storage, std::size_t bytes, Reason reason, Place place);
  // Call this before the bytes change. They are copied if nothing else could bring them back.
  void overwrite(Storage& storage, Reason reason, Place place, bool is_expendable = false);

  // An op is recorded in two steps, so that its inputs outlast its own writes to them.
  Op* begin_op(std::vector<Value*> inputs, bool may_hold_inputs);
  // A null result is left without a maker. With no results, the op is forgotten.
  void finish_op(Op* op, std::shared_ptr<const void> call, const std::vector<Storage*>& results,
                 double seconds, Place place);

  // Notes that one of autograd's slots holds a storage. Returns the slot's stamp.
  std::uint64_t save(Storage& storage);
  void unsave(Storage& storage, std::uint64_t stamp);
  // Notes that the backward pass has come to a slot.
  void reach(Storage& storage, std::uint64_t stamp);

  void drop(Storage& storage);
  // Empty if a value that it needs has been given up.
  std::optional<Plan> plan(Storage& dropped);
  void note_restored(Storage& storage);

  // Forgets the storages that have died.
  void sweep();
  // Forgets the makers of values that nothing has saved or read, such as the loss. Each would keep
  // the whole pass alive.
  void trim();
  // Forgets the makers of all values that the program still holds.
  void cut();
  // Lets go of the storages that only the tape holds and that do not pay for their bytes.
  void release_unprofitable();
  // Lets go of expendable copies. Dropped values that need them are lost.
  void release_expendable();
  // Restarts pass_bytes() and pass_seconds(). What earlier passes still hold counts again.
  void begin_pass();

  const std::vector<std::shared_ptr<Storage>>& storages() const { return storages_; }
  bool has_saves() const { return save_count_ > 0; }
  // The bytes of all storages that have been saved, dead ones included. It serves as a clock.
  std::uint64_t saved_bytes() const { return saved_bytes_; }
  // How many saved bytes the backward pass will go through before it needs this storage.
  std::uint64_t distance_to(const Storage& storage) const;
  // What the forward pass has saved, and what its ops took.
  std::uint64_t pass_bytes() const { return pass_bytes_; }
  double pass_seconds() const { return pass_seconds_; }
  // The share of the pass that the backward pass has gone through.
  double progress() const;
  // The resident bytes that were made since recording began and are saved or held.
  std::size_t activation_bytes() const { return activation_bytes_; }
  std::uint64_t new_visit() { return ++visit_; }

 private:
  void attach(Storage& storage, Value* value);
  void remove(Storage& storage);
  void update(Storage& storage);
  void forget_maker(Value& value);
  void unlink(Value& value);
  void collect();
  std::vector<Value*> dependents_of(Value& value);
  void give_up(const std::vector<Value*>& dependents);
  template <typename Visit>
  void for_each_storage(Visit visit);

  std::vector<std::shared_ptr<Storage>> storages_;
  // Ops that have lost their last result. A list, since a long chain would overflow the stack.
  std::vector<Op*> dead_ops_;
  std::size_t sweep_at_ = 0, save_count_ = 0, activation_bytes_ = 0;
  std::uint64_t order_ = 0, visit_ = 0, saved_bytes_ = 0, position_ = 0, pass_bytes_ = 0;
  std::uint32_t trims_ = 0;
  bool is_trimming_ = false;
  double seconds_ = 0, pass_seconds_ = 0;
};

}  // namespace memstow::tape
