#include "narrowcast/platform/stream_copy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <vector>

namespace narrowcast {
namespace {

TEST(StreamCopyTest, CopiesOnlyTheRangeAtEveryAlignmentAndLength) {
  std::vector<uint8_t> source(200);
  std::ranges::iota(source, uint8_t{1});
  for (int offset = 0; offset < 64; ++offset) {
    for (int bytes = 0; bytes <= std::ssize(source); ++bytes) {
      std::vector<uint8_t> actual(300), expected(300);
      StreamCopy(source.data(), bytes, &actual[offset]);
      FinishStreaming();
      std::copy_n(source.begin(), bytes, &expected[offset]);
      ASSERT_EQ(actual, expected) << "offset " << offset << ", bytes " << bytes;
    }
  }
}

}  // namespace
}  // namespace narrowcast
