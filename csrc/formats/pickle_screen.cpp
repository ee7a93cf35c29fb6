#include "formats/pickle_screen.h"

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace memstow {
namespace {

// Simulates the unpickler's stack, recording only which objects are containers.
class Screen {
 public:
  explicit Screen(std::string_view pickle) : pickle_(pickle) {}

  // Returns false at the end of the pickle. Python's pickletools documents the opcodes.
  bool step() {
    const std::size_t start = at_;
    const std::uint64_t opcode = read(1);
    // clang-format off
    switch (opcode) {
      case '.': return false;
      case 0x80: read(1); break;                                // PROTO
      case 0x95: begin_frame(start); break;
      case 'N': case 0x88: case 0x89: push_scalar(0); break;    // None, True, False
      case 'K': push_scalar(1); break;                          // integers
      case 'M': push_scalar(2); break;
      case 'J': push_scalar(4); break;
      case 'G': push_scalar(8); break;                          // a float
      case 0x8a: case 0x8c: case 'C': push_scalar(read(1)); break;  // a long, text, bytes
      case 'X': case 'B': push_scalar(read(4)); break;
      case '}': case ']': case ')': stack_.push_back(true); break;
      case '(': marks_.push_back(stack_.size()); break;
      case 0x85: case 0x86: case 0x87:                          // tuples
        pop(opcode - 0x84); stack_.push_back(true); break;
      case 't': pop(count_to_mark()); stack_.push_back(true); break;
      case 'a': pop(1); break;                                  // list items
      case 'e': pop(count_to_mark()); break;
      case 's': pop_items(2); break;                            // dict items
      case 'u': pop_items(count_to_mark()); break;
      case 0x94: remember(memo_.size()); break;
      case 'q': remember(read(1)); break;
      case 'r': remember(read(4)); break;
      case 'h': recall(read(1)); break;
      case 'j': recall(read(4)); break;
      case 'c': case 'i': case 0x93: case 'R': case 0x81: case 0x82: case 0x83: case 0x84:
        refuse("names a class or function, which could run code");
      default: refuse("holds something other than plain data");
    }
    // clang-format on
    // An opcode that crosses a frame's end would make the unpickler read other opcodes than were
    // screened.
    if (opcode != 0x95 && start < frame_end_ && at_ > frame_end_) refuse("is damaged");
    return true;
  }

 private:
  [[noreturn]] void refuse(const std::string& reason) const {
    throw std::invalid_argument("byte " + std::to_string(at_) + ": the pickle " + reason);
  }
  void require(std::uint64_t bytes) const {
    if (bytes > pickle_.size() - at_) refuse("is cut off");
  }
  std::uint64_t read(std::size_t bytes) {
    require(bytes);
    std::uint64_t value = 0;
    for (std::size_t i = 0; i < bytes; ++i) {
      value |= std::uint64_t{static_cast<unsigned char>(pickle_[at_++])} << 8 * i;
    }
    return value;
  }
  void begin_frame(std::size_t start) {
    if (start < frame_end_) refuse("is damaged");
    const std::uint64_t bytes = read(8);
    require(bytes);
    frame_end_ = at_ + bytes;
  }
  void push_scalar(std::uint64_t bytes) {
    require(bytes);
    at_ += bytes;
    stack_.push_back(false);
  }
  std::size_t count_to_mark() {
    if (marks_.empty() || marks_.back() > stack_.size()) refuse("is damaged");
    const std::size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }
  void pop(std::size_t count) {
    if (count > stack_.size()) refuse("is damaged");
    stack_.resize(stack_.size() - count);
  }
  void pop_items(std::size_t count) {
    for (; count >= 2; count -= 2) {
      pop(1);
      if (!stack_.empty() && stack_.back()) refuse("has a container as a key");
      pop(1);
    }
    if (count > 0) refuse("is damaged");
  }
  void remember(std::uint64_t index) {
    if (stack_.empty() || index != memo_.size()) refuse("is damaged");
    memo_.push_back(stack_.back());
  }
  void recall(std::uint64_t index) {
    if (index >= memo_.size()) refuse("is damaged");
    stack_.push_back(memo_[index]);
  }

  std::string_view pickle_;
  std::size_t at_ = 0;
  std::size_t frame_end_ = 0;
  std::vector<bool> stack_, memo_;
  std::vector<std::size_t> marks_;
};

}  // namespace

void screen_pickle(std::string_view pickle) {
  for (Screen screen(pickle); screen.step();) continue;
}

}  // namespace memstow
