#pragma once

#include <stdint.h>

// What the recorder writes down of a program that has no budget, and the core's forecast reads.
// The two are compiled apart, so this is plain C.
extern "C" {
enum MemstowEventKind : uint8_t {
  // These are the program's. The numbers are those of `Mark` in torch/_watch/op_log.py.
  kMemstowBackwardBegins,
  kMemstowBackwardEnds,
  kMemstowUpdateBegins,
  kMemstowUpdateEnds,
  kMemstowStepEnds,
  // The next log-softmax begins a loss that fit would compute by rows.
  kMemstowLossBegins,

  // A storage that no op was seen to make. These two number the storages, from 0.
  kMemstowOlder,
  kMemstowResult,
  kMemstowOperand,
  // It follows its operands and results. `bytes` are its scratch, and `offset` the live bytes that
  // belong to no storage of the log.
  kMemstowOp,
  kMemstowDeath,
};

enum MemstowEventFlag : uint8_t {
  kMemstowIsMapped = 1,
  kMemstowIsWritten = 2,
  kMemstowIsSkimmed = 4,
  kMemstowIsRepeatable = 8,
  // It is overwritten whole, so its earlier bytes do not matter.
  kMemstowIsBlank = 16,
};

struct MemstowEvent {
  MemstowEventKind kind;
  uint8_t flags;
  uint32_t storage;
  uint64_t offset, bytes;
  // What an op took. For a mark, the program's own time since the log began.
  double seconds;
};
}
