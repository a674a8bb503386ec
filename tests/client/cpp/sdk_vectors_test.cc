// Checks the SDK against tests/client/sdk_vectors.json, which the Python SDK's tests also read.
#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/escaping.h"
#include "client/cpp/operations/bank_state.h"
#include "client/cpp/operations/tiling.h"
#include "client/cpp/transport/retry_policy.h"
#include "gtest/gtest.h"

namespace narrowcast::client {
namespace {

using Json = nlohmann::json;

Json ReadVectors(const char* section) {
  return Json::parse(std::ifstream(NARROWCAST_SDK_VECTORS)).at(section);
}

Bytes DecodeHex(const std::string& hex) {
  std::string bytes;
  EXPECT_TRUE(absl::HexStringToBytes(hex, &bytes));
  return {bytes.begin(), bytes.end()};
}

absl::Status MakeStepError(const Json& step) {
  if (step.at("busy")) return MakeBusyError("busy");
  auto code = absl::StatusCode::kUnauthenticated;  // The highest code.
  while (code != absl::StatusCode::kOk && step.at("code") != absl::StatusCodeToString(code)) {
    code = static_cast<absl::StatusCode>(std::to_underlying(code) - 1);
  }
  EXPECT_NE(code, absl::StatusCode::kOk) << "unknown code " << step.at("code");
  return {code, "error"};
}

Channel MakeUnconnectedChannel(const Json& vectors) {
  const int64_t timeout_ms = vectors.at("connect_timeout_ms");
  return Channel::Open("unix:unused", {}, absl::Milliseconds(timeout_ms)).value();
}

TEST(SdkVectorsTest, TilingMatches) {
  for (const Json& test_case : Json(ReadVectors("tiling").at("cases"))) {
    SCOPED_TRACE(test_case.at("name").dump());
    const Json& grid = test_case.at("grid");
    const Json& block = test_case.at("block");
    const Tiling tiling({grid[0], grid[1], grid[2], {block[0], block[1]}},
                        test_case.at("max_elements"), test_case.at("keep_blocks"));
    Json tiles;
    for (int64_t i = 0; i < tiling.size(); ++i) {
      const Tile tile = tiling[i];
      tiles.push_back({tile.matrix, tile.row, tile.col, tile.grid.matrix_count, tile.grid.rows,
                       tile.grid.cols, tile.origin().first_index});
    }
    EXPECT_EQ(tiles, test_case.at("tiles"));
    EXPECT_EQ(tiling.splits_matrices(), test_case.at("splits_matrices").get<bool>());
    EXPECT_EQ(tiling.splits_blocks(), test_case.at("splits_blocks").get<bool>());
  }
}

TEST(SdkVectorsTest, BankIdsMatch) {
  for (const Json& test_case : Json(ReadVectors("bank_ids").at("cases"))) {
    SCOPED_TRACE(test_case.at("name").dump());
    Quantized weights{.format = test_case.at("format"),
                      .data = DecodeHex(test_case.at("data")),
                      .scales = DecodeHex(test_case.at("scales")),
                      .global_scale = DecodeHex(test_case.at("global_scale"))};
    for (const int64_t dimension : test_case.at("shape")) weights.shape.push_back(dimension);
    if (const Json& block = test_case.at("block"); !block.is_null()) {
      weights.block = Block{block[0], block[1]};
    }
    const Layout layout = Layout::Create(weights.format, weights.shape, weights.block).value();
    EXPECT_EQ(BankState(layout, weights, "").id(), test_case.at("id").get<std::string>());
  }
}

TEST(SdkVectorsTest, RetryActionsMatch) {
  using enum RetryPolicy::Action;
  const std::map<RetryPolicy::Action, std::string> action_names = {
      {kFail, "fail"},
      {kBackoff, "backoff"},
      {kReload, "reload"},
      {kBackoffAndReload, "backoff_and_reload"}};
  const Json vectors = ReadVectors("retry");
  const Channel channel = MakeUnconnectedChannel(vectors);
  for (const Json& test_case : vectors.at("cases")) {
    SCOPED_TRACE(test_case.at("name").dump());
    CallContext context;
    if (test_case.at("can_reload"))
      context.reload = [](const auto&...) { return absl::OkStatus(); };
    const bool shared_memory = test_case.at("shared_memory");
    RetryPolicy policy(context, channel, shared_memory);
    for (const Json& step : test_case.at("steps")) {
      const absl::Status error = MakeStepError(step);
      const auto action = policy.SelectAction(error, absl::FromUnixMillis(step.at("elapsed_ms")));
      const bool falls_back =
          action == kFail && shared_memory && RequiresFallback(error, /*in_place=*/true);
      EXPECT_EQ(falls_back ? "fall_back" : action_names.at(action),
                step.at("action").get<std::string>());
    }
  }
}

TEST(SdkVectorsTest, BackoffsMatch) {
  const Json vectors = ReadVectors("retry");
  const Channel channel = MakeUnconnectedChannel(vectors);
  const CallContext context;
  RetryPolicy policy(context, channel, /*uses_shared_memory=*/false);
  for (const int64_t expected_ms : vectors.at("backoff_ms")) {
    EXPECT_EQ(policy.AdvanceBackoff(), absl::Milliseconds(expected_ms));
  }
}

}  // namespace
}  // namespace narrowcast::client
