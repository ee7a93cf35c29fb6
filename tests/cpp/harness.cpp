#include "harness.h"

#include <fnmatch.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <new>
#include <string>

namespace harness {
namespace {

std::map<std::string, void (*)()>& tests() {
  static std::map<std::string, void (*)()> all;
  return all;
}

}  // namespace

thread_local int news_until_failure = 0;

bool add_test(const char* name, void (*body)()) { return tests().emplace(name, body).second; }

void fail(const char* file, int line, const char* condition) {
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
  std::abort();
}

}  // namespace harness

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  const bool refused = harness::news_until_failure > 0 && --harness::news_until_failure == 0;
  if (void* memory = refused ? nullptr : std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
void* operator new[](std::size_t bytes) { return operator new(bytes); }
[[gnu::noinline]] void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept {
  return std::malloc(bytes);
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { operator delete(memory); }
void operator delete[](void* memory) noexcept { operator delete(memory); }
void operator delete[](void* memory, std::size_t) noexcept { operator delete(memory); }

// Runs the tests whose names match a shell pattern, or all of them.
int main(int argc, char** argv) {
  for (const auto& [name, body] : harness::tests()) {
    if (argc > 1 && fnmatch(argv[1], name.c_str(), FNM_EXTMATCH) != 0) continue;
    std::printf("%s\n", name.c_str());
    std::fflush(stdout);
    body();
  }
}
