// Tests weights that a server loads by name, through the C++ SDK.
#include <atomic>
#include <future>
#include <map>
#include <vector>

#include "absl/strings/str_cat.h"
#include "narrowcast/weight_source.h"
#include "tests/server/raw_call.h"
#include "tests/server/spy_backend.h"
#include "tests/server/stub_client.h"
#include "tests/server/test_data.h"
#include "tests/server/test_server.h"

namespace narrowcast {
namespace {

struct InMemoryWeightSource : WeightSource {
  const Layouts& layouts() const override { return layouts_by_name; }

  absl::Status Read(const std::string& name, const MutablePlanes& planes) const override {
    ++read_count;
    if (should_fail) return absl::NotFoundError("injected read error");
    const Quantized& quantized = tensors.at(name);
    std::ranges::copy(quantized.data, planes.codes);
    std::ranges::copy(quantized.scales, planes.scales);
    std::ranges::copy(quantized.global_scale, planes.global_scales);
    return absl::OkStatus();
  }

  Layouts layouts_by_name;
  std::map<std::string, Quantized> tensors;
  mutable std::atomic<int> read_count = 0;
  std::atomic<bool> should_fail = false;
};

class NamedBanksTest : public testing::Test {
 protected:
  Quantized& AddTensor(const std::string& name, const Shape& shape, const char* format = "mxfp8",
                       std::optional<Block> block = std::nullopt) {
    source_->layouts_by_name.emplace(name, Layout::Create(format, shape, block).value());
    const Tensor values = MakeRandomF32(shape, source_->layouts_by_name.size());
    return source_->tensors[name] =
               reference_client_.Quantize(values, format, {.block = block}).value();
  }

  Client StartServerAndConnect(ServerOptions options = {}) {
    options.weights = source_;
    return server_.emplace(backend_, options).Connect();
  }

  Tensor ComputeExpectedOutput(const std::string& name) const {
    return reference_client_.Linear(activations_, source_->tensors.at(name)).value();
  }

  const TestServer reference_server_{MakeCpuBackend().value()};
  const Client reference_client_ = reference_server_.Connect();
  const Tensor activations_ = MakeRandomF32({1, 64});
  const std::shared_ptr<InMemoryWeightSource> source_ = std::make_shared<InMemoryWeightSource>();
  const std::shared_ptr<SpyBackend> backend_ = std::make_shared<SpyBackend>();
  std::optional<TestServer> server_;
};

TEST_F(NamedBanksTest, ListsAllPagesWithoutReadingWeights) {
  for (int i = 0; i < 2001; ++i) {
    source_->layouts_by_name.emplace(absl::StrCat("w", 1000 + i),
                                     Layout::Create("nvfp4", {3, 16}).value());
  }
  const std::vector<BankInfo> banks = StartServerAndConnect().ListNamedBanks().value();
  ASSERT_EQ(banks.size(), 2001);
  EXPECT_EQ(banks.back().name, "w3000");
  EXPECT_EQ(banks.back().layout.shape(), (Shape{3, 16}));
  EXPECT_EQ(source_->read_count, 0);
  EXPECT_THAT(reference_client_.ListNamedBanks().value(), testing::IsEmpty());
}

TEST_F(NamedBanksTest, LoadsNonAsciiNameWithContentId) {
  const std::string name = "caf\xc3\xa9, \n";
  const Quantized& quantized = AddTensor(name, {40, 64}, "nvfp4");
  const Client client = StartServerAndConnect();
  const RemoteBank bank = client.GetBank(name).value();
  EXPECT_EQ(bank.name(), name);
  EXPECT_EQ(bank.id(), reference_client_.Load(quantized)->id());
  EXPECT_EQ(client.Linear(activations_, bank).value(), ComputeExpectedOutput(name));
  EXPECT_THAT(client.GetBank("v"), FailsWith(kNotFound, "no tensor named \"v\""));
  EXPECT_THAT(reference_client_.GetBank("v"), FailsWith(kNotFound, "--weights"));
}

TEST_F(NamedBanksTest, ConcurrentCacheMissesShareOneRead) {
  AddTensor("w", {40, 64});
  const Client client = StartServerAndConnect({.workers = 8});
  const RemoteBank bank = client.GetBank("w").value();
  ASSERT_TRUE(client.DropBank(bank.id()).ok());
  backend_->SetBlocked(true);
  std::vector<std::future<absl::StatusOr<Tensor>>> calls(12);
  for (auto& call : calls) call = client.LinearAsync(activations_, bank);
  EXPECT_TRUE(WaitUntil([&] { return server_->usage().queued_calls == 4; }));
  backend_->SetBlocked(false);
  for (auto& call : calls) EXPECT_EQ(call.get().value(), ComputeExpectedOutput("w"));
  EXPECT_EQ(source_->read_count, 2);
  EXPECT_TRUE(server_->WaitUntilIdle());
}

TEST_F(NamedBanksTest, ReloadsAfterEvictionReadErrorAndRestart) {
  AddTensor("v", {512, 64});
  AddTensor("w", {512, 64});
  const int64_t bank_bytes = backend_->GetBankBytes(source_->layouts_by_name.at("w"));
  const Client client = StartServerAndConnect({.bank_memory_bytes = bank_bytes});
  const RemoteBank bank_v = client.GetBank("v").value();
  const RemoteBank bank_w = client.GetBank("w").value();
  EXPECT_EQ(client.Linear(activations_, bank_v).value(), ComputeExpectedOutput("v"));
  EXPECT_EQ(source_->read_count, 3);
  EXPECT_EQ(server_->usage().bank_bytes, bank_bytes);

  source_->should_fail = true;
  EXPECT_THAT(client.Linear(activations_, bank_w),
              FailsWith(absl::StatusCode::kDataLoss, "injected read error"));
  EXPECT_EQ(client.Linear(activations_, bank_v).value(), ComputeExpectedOutput("v"));
  source_->should_fail = false;
  EXPECT_EQ(client.Linear(activations_, bank_w).value(), ComputeExpectedOutput("w"));
  server_->Stop();
  server_->Start();
  EXPECT_EQ(client.Linear(activations_, bank_w).value(), ComputeExpectedOutput("w"));
}

TEST_F(NamedBanksTest, RejectsLinearWithUnexpectedBankId) {
  const std::string id = reference_client_.Load(AddTensor("w", {4, 1}))->id();
  const Client client = StartServerAndConnect();
  const auto call_linear = [&](const std::string& expected_id) {
    const std::string text =
        absl::StrCat("name: 'w' activations {dtype: 'f32' shape: 1 data: 'aaaa'} ",
                     "expected_bank_id: '", expected_id, "'");
    return RawCall(*server_, "PlanarLinear").Send(SerializeRequest("PlanarLinear", text)).Finish();
  };
  for (int i = 0; i < 2; ++i) {  // The bank is resident only in the second iteration.
    EXPECT_THAT(call_linear("0123"),
                FailsWith(absl::StatusCode::kFailedPrecondition, "get the bank again by name"));
  }
  EXPECT_EQ(call_linear(id), absl::OkStatus());
  ASSERT_TRUE(client.DropBank(id).ok());
  EXPECT_EQ(call_linear(id), absl::OkStatus());
}

TEST_F(NamedBanksTest, ReportsChangedShapeAndMissingNameAsFailedPrecondition) {
  const std::string id = reference_client_.Load(AddTensor("w", {4, 2}))->id();
  AddTensor("v", {4, 1});
  const Client client = StartServerAndConnect();
  const auto call_linear = [&](const std::string& name, const std::string& expected_id) {
    const std::string text =
        absl::StrCat("name: '", name, "' activations {dtype: 'f32' shape: 1 data: 'aaaa'} ",
                     "expected_bank_id: '", expected_id, "'");
    return RawCall(*server_, "PlanarLinear").Send(SerializeRequest("PlanarLinear", text)).Finish();
  };
  for (const char* name : {"w", "missing", "v,w"}) {
    EXPECT_THAT(call_linear(name, "0123"),
                FailsWith(absl::StatusCode::kFailedPrecondition, "get the bank again by name"));
  }
  EXPECT_TRUE(absl::IsNotFound(call_linear("missing", "")));
  ASSERT_TRUE(client.DropBank(id).ok());
  EXPECT_TRUE(absl::IsInvalidArgument(call_linear("w", id)));
}

TEST_F(NamedBanksTest, PinnedBankServesAfterReplacementWhileResident) {
  AddTensor("w", {40, 64});
  const Tensor old_output = ComputeExpectedOutput("w");
  const Client client = StartServerAndConnect();
  const RemoteBank old_bank = client.GetBank("w").value();
  const auto new_source = std::make_shared<InMemoryWeightSource>();
  new_source->layouts_by_name = source_->layouts_by_name;
  new_source->tensors["w"] = AddTensor("other", {40, 64});

  EXPECT_FALSE(server_->ReplaceWeights(absl::NotFoundError("no file")).ok());
  EXPECT_EQ(client.GetBank("w")->id(), old_bank.id());
  ASSERT_EQ(server_->ReplaceWeights(new_source), absl::OkStatus());
  EXPECT_EQ(client.Linear(activations_, client.GetBank("w").value()).value(),
            ComputeExpectedOutput("other"));
  EXPECT_EQ(client.Linear(activations_, old_bank).value(), old_output);
  ASSERT_TRUE(client.DropBank(old_bank.id()).ok());
  EXPECT_THAT(client.Linear(activations_, old_bank),
              FailsWith(absl::StatusCode::kFailedPrecondition, "get the bank again by name"));
}

TEST_F(NamedBanksTest, ReportsReadinessOnlyAfterPreload) {
  AddTensor("v", {40, 64});
  AddTensor("w", {40, 64});
  const Client client = StartServerAndConnect({.preload = true});
  const auto check_health = [&] {
    return CheckHealth(server_->address(), std::nullopt, absl::Seconds(20));
  };
  EXPECT_FALSE(check_health().ok());
  ASSERT_EQ(server_->Preload(), absl::OkStatus());
  EXPECT_EQ(check_health(), absl::OkStatus());
  EXPECT_EQ(client.ListBanks()->size(), 2);
}

TEST_F(NamedBanksTest, RejectsPreloadAndMlpWhoseBanksDoNotFitTogether) {
  AddTensor("up", {512, 64});
  AddTensor("down", {64, 512});
  const int64_t bank_bytes = backend_->GetBankBytes(source_->layouts_by_name.at("up"));
  StartServerAndConnect({.bank_memory_bytes = bank_bytes * 3 / 2, .preload = true});
  EXPECT_THAT(server_->Preload(), FailsWith(kResourceExhausted, "omit --preload"));
  EXPECT_EQ(source_->read_count, 0);
  v1::MlpRequest request;
  *request.mutable_activations() = MakeTensorMessage(activations_);
  request.mutable_up()->set_name("up");
  request.mutable_down()->set_name("down");
  EXPECT_THAT(StubClient(*server_).Call(&Stub::Mlp, request),
              FailsWith(kResourceExhausted, "bank memory together"));
}

TEST_F(NamedBanksTest, RejectsOversizedTensorBeforeReading) {
  source_->layouts_by_name.emplace("large", Layout::Create("mxfp8", {512, 1024}).value());
  source_->layouts_by_name.emplace("huge", Layout::Create("mxfp8", {1 << 20, 1 << 20}).value());
  const Client client =
      StartServerAndConnect({.max_message_bytes = 64 << 10, .work_memory_bytes = 256 << 10});
  EXPECT_THAT(client.GetBank("large"), FailsWith(kResourceExhausted, "--work-memory"));
  EXPECT_THAT(client.GetBank("huge"), FailsWith(kResourceExhausted, "--bank-memory"));
  EXPECT_EQ(source_->read_count, 0);
}

TEST_F(NamedBanksTest, ReportsNameOfInvalidTensor) {
  AddTensor("w", {4, 64}).data[70] = 0x7F;
  EXPECT_THAT(StartServerAndConnect().GetBank("w"),
              FailsWith(absl::StatusCode::kDataLoss, "load \"w\""));
}

TEST_F(NamedBanksTest, ConcatenationAlignsMatricesToBlockBoundaries) {
  AddTensor("q", {40, 64}, "block_fp8_f32", Block{16, 16});
  AddTensor("k", {20, 64}, "block_fp8_f32", Block{16, 16});
  const Client client = StartServerAndConnect();
  Bytes expected = ComputeExpectedOutput("q").data;
  expected.resize(48 * sizeof(float));
  std::ranges::copy(ComputeExpectedOutput("k").data, std::back_inserter(expected));
  EXPECT_EQ(client.Linear(activations_, client.GetBank("q,k").value())->data, expected);
}

TEST_F(NamedBanksTest, RejectsConcatenationOfIncompatibleMatrices) {
  AddTensor("a", {4, 64}, "nvfp4");
  AddTensor("b", {4, 64}, "nvfp4");
  AddTensor("narrow", {4, 32}, "nvfp4");
  AddTensor("fp8", {4, 64});
  AddTensor("stack", {2, 4, 64});
  AddTensor("short", {4, 64}, "block_fp8");
  const Client client = StartServerAndConnect();
  EXPECT_THAT(client.GetBank("a,b"), FailsWith(kInvalidArgument, "equal global scales"));
  for (const char* name : {"a,narrow", "a,fp8", "stack,fp8", "short,short"}) {
    EXPECT_THAT(client.GetBank(name), FailsWith(kInvalidArgument, "one format, width and block"));
  }
  EXPECT_THAT(client.GetBank("a,"), FailsWith(kNotFound, "named \"\""));
  EXPECT_THAT(client.GetBank("a,a,a,a,a,a,a,a,a,a,a,a,a,a,a,a,a"),
              FailsWith(kInvalidArgument, "most 16"));
}

}  // namespace
}  // namespace narrowcast
