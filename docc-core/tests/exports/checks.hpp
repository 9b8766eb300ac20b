// The assertions of the C++ programs here.
#include <docc.hpp>

#define CHECK(condition) \
  if (!(condition)) throw std::logic_error("line " + std::to_string(__LINE__) + ": " #condition)

#define CHECK_THROWS(statement, expected, words)                              \
  try {                                                                       \
    statement;                                                                \
    CHECK(!"it throws");                                                      \
  } catch (const docc::Error &error) {                                        \
    if (error.status() != expected || !strstr(error.what(), words)) throw;    \
  }
