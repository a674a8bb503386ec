// The threads, streams and regions that a client holds.
#include <filesystem>
#include <future>

#include "narrowcast/cpu_backend.h"
#include "tests/platform/thread_creation_failure.h"
#include "tests/server/test_data.h"
#include "tests/server/test_server.h"

namespace narrowcast {
namespace {

int CountRegionFiles() {
  int count = 0;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    count +=
        std::filesystem::read_symlink(entry, ignored).native().starts_with("/memfd:narrowcast");
  }
  return count;
}

RemoteBank LoadSmallBank(const Client& client, uint32_t seed) {
  return client.Load(client.Quantize(MakeRandomF32({8, 32}, seed), "mxfp8").value()).value();
}

TEST(ResourcesTest, AsyncCallRunsOnCallerIfNoThreadCanStart) {
  const TestServer server(MakeCpuBackend().value());
  const Client client = server.Connect();
  const Tensor input = MakeRandomF32({32});
  const Tensor expected = client.Cast(input, Dtype::kF16).value();
  const ThreadCreationFailure failure;
  auto result = client.CastAsync(input, Dtype::kF16);
  EXPECT_EQ(result.wait_for(std::chrono::seconds(0)), std::future_status::ready);
  EXPECT_TRUE(result.get().value() == expected);
}

TEST(ResourcesTest, OpenStreamsAreCappedAtHalfOfServerLimit) {
  const TestServer server(MakeCpuBackend().value(), {.max_streams = 4});
  const Client client = server.Connect({.timeout = absl::Seconds(20), .shared_memory = false});
  for (uint32_t seed = 0; seed < 3; ++seed) {
    EXPECT_TRUE(client.Linear(MakeRandomF32({32}), LoadSmallBank(client, seed)).ok());
  }
  EXPECT_EQ(client.traffic().streamed_calls, 2);
  for (uint32_t seed = 3; seed < 10; ++seed) {
    EXPECT_TRUE(client.Linear(MakeRandomF32({32}), LoadSmallBank(client, seed)).ok());
  }
}

TEST(ResourcesTest, RegistersExpiredRegionsAgain) {
  const TestServer server(MakeCpuBackend().value(), {.stall_timeout = absl::Milliseconds(300)});
  const Client client = server.Connect();
  const Tensor input = MakeRandomF32({256, 512});
  const SharedBuffer output = client.Allocate(std::ssize(input.data)).value();
  for (int i = 0; i < 2; ++i) {
    std::ranges::fill(output.bytes(), 0);
    EXPECT_TRUE(client.CastInto(input, Dtype::kF32, output.bytes()).ok());
    EXPECT_TRUE(std::ranges::equal(output.bytes(), input.data));
    EXPECT_TRUE(WaitUntil([&] { return server.usage().region_count == 0; }));
  }
  EXPECT_EQ(client.traffic().in_place_bytes, 2 * input.data.size());
}

TEST(ResourcesTest, FailedCallsAndDestroyedClientKeepNoRegionsOrStreams) {
  const TestServer server(MakeCpuBackend().value());
  const int initial_file_count = CountRegionFiles();
  std::optional<Client> client = server.Connect();
  const RemoteBank bank = LoadSmallBank(*client, 1);  // It outlives the client.
  EXPECT_TRUE(client->Linear(MakeRandomF32({32}), bank).ok());
  Tensor invalid = MakeRandomF32({256, 512});
  SetF32(invalid.data, 9, NAN);
  for (int i = 0; i < 20; ++i) {
    EXPECT_THAT(client->Quantize(invalid, "mxfp8"), FailsWith(kInvalidArgument, "index 9"));
  }
  EXPECT_EQ(server.usage().region_count, 1);
  for (int i = 0; i < 20; ++i) {
    EXPECT_FALSE(client->Quantize(invalid, "mxfp8", {.timeout = absl::Microseconds(50 * i)}).ok());
  }
  EXPECT_TRUE(WaitUntil([&] { return server.usage().region_count <= 1; }));
  client.reset();
  EXPECT_TRUE(WaitUntil([&] {
    return server.usage().long_lived_bytes == 0 && server.usage().region_count == 0 &&
           CountRegionFiles() == initial_file_count;
  }));
}

}  // namespace
}  // namespace narrowcast
