#pragma once

#include <string_view>

namespace memstow {

// Throws std::invalid_argument unless `pickle` is whole and holds only plain data: dicts with
// scalar keys, lists, tuples, numbers and text.
//
// Refusing globals keeps an unpickler from running code, but a few bytes can still make it fill
// memory (a huge memo index or length) or overflow the stack (hashing a deep tuple).
void screen_pickle(std::string_view pickle);

}  // namespace memstow
