#pragma once

// Just enough of a test framework that building the tests needs nothing but a compiler.
namespace harness {

bool add_test(const char* name, void (*body)());
[[noreturn]] void fail(const char* file, int line, const char* condition);

// While above zero, it counts this thread's calls of operator new, and the one that ends it fails.
extern thread_local int news_until_failure;

}  // namespace harness

#define TEST(name)                                                                  \
  static void name();                                                               \
  [[maybe_unused]] static const bool name##_added = harness::add_test(#name, name); \
  static void name()

#define CHECK(...) ((__VA_ARGS__) ? void() : harness::fail(__FILE__, __LINE__, #__VA_ARGS__))
