// Tests uploads that several LoadBank calls share.
#include <future>

#include "narrowcast/cpu_backend.h"
#include "tests/server/stub_client.h"
#include "tests/server/test_data.h"

namespace narrowcast {
namespace {

class UploadShareTest : public testing::Test {
 protected:
  absl::StatusOr<v1::LoadBankResponse> SendShare(int index, int count,
                                                 const char* upload_id = "upload") const {
    Quantized share = weights_;
    for (Bytes* plane : {&share.data, &share.scales, &share.global_scale}) {
      *plane = Bytes(plane->begin() + std::ssize(*plane) * index / count,
                     plane->begin() + std::ssize(*plane) * (index + 1) / count);
    }
    return SendShare(share, index, count, upload_id);
  }

  absl::StatusOr<v1::LoadBankResponse> SendShare(const Quantized& share, int index, int count,
                                                 const char* upload_id) const {
    v1::LoadBankRequest request = MakeUploadRequest(share);
    request.mutable_share()->set_upload_id(upload_id);
    request.mutable_share()->set_index(index);
    request.mutable_share()->set_count(count);
    return client_.Upload(&Stub::LoadBank, {request});
  }

  const TestServer server_{MakeCpuBackend().value(),
                           {.max_message_bytes = 64 << 10,
                            .work_memory_bytes = 4 << 20,
                            .stall_timeout = absl::Seconds(1)}};
  const StubClient client_{server_};
  const Quantized weights_ = server_.Connect({.shared_memory = false})
                                 .Quantize(MakeRandomF32({3, 37, 48}), "nvfp4")
                                 .value();
};

TEST_F(UploadShareTest, LastOfConcurrentSharesReturnsBank) {
  std::vector<std::future<absl::StatusOr<v1::LoadBankResponse>>> calls;
  calls.reserve(7);
  for (int i = 6; i >= 0; --i) {
    calls.push_back(std::async(std::launch::async, [this, i] { return SendShare(i, 7); }));
  }
  std::string ids;
  for (auto& call : calls) ids += call.get().value().bank().id();
  EXPECT_EQ(ids, client_.Upload(&Stub::LoadBank, {MakeUploadRequest(weights_)})->bank().id());
  EXPECT_TRUE(server_.WaitUntilIdle());
}

TEST_F(UploadShareTest, RejectsInvalidAndInconsistentShares) {
  EXPECT_THAT(SendShare(0, 9), FailsWith(kInvalidArgument, "count from 1 to 8"));
  EXPECT_THAT(SendShare(weights_, -1, 2, "a"), FailsWith(kInvalidArgument, "index -1"));
  EXPECT_THAT(SendShare(0, 2, ""), FailsWith(kInvalidArgument, "upload_id"));
  EXPECT_THAT(SendShare(weights_, 1, 2, "b"), FailsWith(kInvalidArgument, "must end at"));
  EXPECT_FALSE(SendShare(0, 2).value().has_bank());
  EXPECT_THAT(SendShare(0, 2), FailsWith(kInvalidArgument, "new index"));
  EXPECT_THAT(SendShare(1, 3), FailsWith(kInvalidArgument, "the count"));
  EXPECT_TRUE(SendShare(1, 2).value().has_bank());
}

TEST_F(UploadShareTest, ReleasesMemoryOfAbandonedUpload) {
  EXPECT_FALSE(SendShare(0, 2).value().has_bank());
  EXPECT_GT(server_.usage().work_bytes, 0);
  EXPECT_TRUE(server_.WaitUntilIdle());
  EXPECT_EQ(server_.usage().bank_bytes, 0);
}

TEST_F(UploadShareTest, RejectsUploadThatLeavesNoMemoryForItsOtherCalls) {
  EXPECT_THAT(SendShare({.format = "mxfp8", .shape = {3072, 1024}}, 0, 2, "a"),
              FailsWith(kResourceExhausted, "upload with one call"));
}

}  // namespace
}  // namespace narrowcast
