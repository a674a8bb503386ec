// Passes serialized requests through the server's handlers to the CPU backend, without gRPC. In
// addition to the sanitizers' checks, each Require call asserts an invariant.
#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "absl/log/globals.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "narrowcast/cpu_backend.h"
#include "narrowcast/platform/unix_socket.h"
#include "narrowcast/status_macros.h"
#include "narrowcast/wire/messages.h"
#include "server/handlers/handler.h"
#include "server/rpc/request_size_check.h"
#include "tests/fuzz/request_generator.h"

namespace narrowcast::server {
namespace {

using google::protobuf::Message;
using HandlerFactory = std::unique_ptr<Handler> (*)(const HandlerContext&);

constexpr int64_t kRegionBytes = RequestGenerator::kRegionBytes;

void Require(bool condition, const char* invariant, const absl::Status& status = {}) {
  if (condition) return;
  absl::FPrintF(stderr, "Invariant violated: %s (%v)\n", invariant, status);
  std::abort();
}

// The state that all inputs share. No input affects the next one.
struct Fixture {
  Fixture() {
    spdlog::set_level(spdlog::level::off);
    // Protobuf would log each string that is not valid UTF-8.
    absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
    const FileDescriptor file(memfd_create("fuzz", MFD_ALLOW_SEALING));
    Require(ftruncate(file.get(), kRegionBytes) == 0 &&
                fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK) == 0 && regions.Listen().ok(),
            "region creation succeeds");
    memory = MapShared(file, kRegionBytes).value();
    connection = ConnectUnixSocket(regions.socket_name()).value();
    v1::ShareRegionRequest request;
    request.set_key(regions.key());
    v1::ShareRegionResponse response;
    Require(SendPacket(connection, request.SerializeAsString(), file.get()).ok() &&
                connection.IsReadable(absl::Minutes(10)) &&
                response.ParseFromString(ReceivePacket(connection).value().bytes) &&
                response.code() == 0,
            "region registration succeeds");
    region_id = response.id();
  }

  const ServerOptions options{
      .max_message_bytes = 128 << 10, .work_memory_bytes = 6 << 20, .bank_memory_bytes = 256 << 10};
  const std::unique_ptr<Backend> backend = MakeCpuBackend({.threads = 1}).value();
  const std::unique_ptr<Solver> solver = MakeSolver(*backend, {.threads = 1}).value();
  MemoryBudget budget{kRegionBytes, 0, kRegionBytes};
  RegionRegistry regions{*backend, budget, 1, std::chrono::years(1)};
  MemoryMapping memory;
  FileDescriptor connection;
  std::string region_id;
};

// Runs the calls of one input, which share a bank store.
class Session {
 public:
  Session(Fixture& fixture, FuzzInputReader& reader) : fixture_(fixture), reader_(reader) {
    std::fill_n(fixture_.memory.get(), kRegionBytes, 0);
  }

  void RunRandomCall() {
    RequestGenerator generator(reader_, fixture_.region_id, fixture_.memory.get());
    v1::GetBankRequest id_request;  // Field 1 is also DropBank's id and ListBanks' page_token.
    id_request.set_id(bank_.id());
    switch (reader_.NextBelow(10)) {
      case 0:
        return RunUnaryCall(MakeQuantizeHandler, generator.MakeQuantizeRequest());
      case 1:
        return RunUnaryCall(MakeDequantizeHandler, generator.MakeDequantizeRequest());
      case 2:
        return RunUnaryCall(MakeCastHandler, generator.MakeCastRequest());
      case 3:
        return RunUnaryCall(MakeLinearHandler, generator.MakeLinearRequest({}));
      case 4:
        return RunUnaryCall(MakeLinearHandler, generator.MakeLinearRequest(bank_));
      case 5:
        bank_ = RunUpload<v1::LoadBankResponse>(MakeLoadBankHandler, generator.MakeUploadRequests())
                    .bank();
        return;
      case 6:
        return CompareValidationWithLoad(generator.MakeDequantizeRequest().input());
      case 7:
        return RunMlp(generator);
      case 8:
        return RunCalibratedQuantize(generator);
      default:
        return RunUnaryCall(
            reader_.PickOneOf<HandlerFactory>({MakeGetBankHandler, MakeListBanksHandler,
                                               MakeDropBankHandler, MakeGetHessianHandler,
                                               MakeDropHessianHandler, MakeSocketTicketHandler,
                                               MakeGetInfoHandler, MakeReflectionHandler}),
            id_request);
    }
  }

 private:
  absl::Status HandleRequest(Handler& handler, const Message& request) {
    std::string bytes = request.SerializeAsString();
    const bool is_corrupted = reader_.NextOneIn(8);
    if (is_corrupted) {
      const int64_t offset = reader_.NextBelow(bytes.size() + 1);
      const int64_t length = reader_.PickOneOf<int64_t>({1, 0, 2, INT32_MAX});
      bytes.replace(offset, length, reader_.NextBytes(reader_.PickOneOf({1, 0, 2, 10, 200})));
    }
    google::protobuf::io::ArrayInputStream chunks(bytes.data(), static_cast<int>(bytes.size()),
                                                  999);
    const absl::Status field_status = CheckFieldBytes(chunks, *handler.request().GetDescriptor());
    Require(field_status.ok() || is_corrupted, "an uncorrupted request passes CheckFieldBytes",
            field_status);
    NC_RETURN_IF_ERROR(field_status);
    if (!handler.request().ParseFromString(bytes)) return MakeMalformedRequestError();
    return RunWorkItem(handler.ValidateRequest({}));
  }

  absl::Status RunWorkItem(absl::StatusOr<WorkItem> item) {
    NC_RETURN_IF_ERROR(item.status());
    reserved_bytes_ = item->reserved_bytes;
    Require(reserved_bytes_ >= 0, "reserved_bytes does not overflow");
    if (reserved_bytes_ > fixture_.options.work_memory_bytes) {
      return absl::ResourceExhaustedError("reserved_bytes exceeds work_memory_bytes");
    }
    if (auto* task = std::get_if<InlineTask>(&item->task)) return task->run();
    if (auto* task = std::get_if<WorkerTask>(&item->task)) {
      for (int64_t i = 0; i < task->slice_count; ++i) NC_RETURN_IF_ERROR(task->run());
    }
    if (auto* task = std::get_if<BatchedTask>(&item->task)) {
      return RunBatchedCalls(*fixture_.backend, task->target, {task->prepare()});
    }
    return absl::OkStatus();
  }

  static void CheckStatus(const absl::Status& status) {
    Require(
        status.ok() || ((absl::IsInvalidArgument(status) || absl::IsNotFound(status) ||
                         absl::IsResourceExhausted(status) || absl::IsFailedPrecondition(status)) &&
                        !status.message().empty() && status.message().size() < 2048),
        "an error has a documented code and a short message", status);
  }

  void RunUnaryCall(HandlerFactory make_handler, const Message& request) {
    const std::unique_ptr<Handler> handler = make_handler(context_);
    std::vector<uint8_t> expected_memory(fixture_.memory.get(),
                                         fixture_.memory.get() + kRegionBytes);
    const absl::Status status = HandleRequest(*handler, request);
    CheckStatus(status);
    const Message& parsed_request = handler->request();
    for (int i = 0; i < parsed_request.GetDescriptor()->field_count(); ++i) {
      const auto* field = parsed_request.GetDescriptor()->field(i);
      if (!field->name().starts_with("output_")) continue;
      const auto& slice = static_cast<const v1::Place&>(
          parsed_request.GetReflection()->GetMessage(parsed_request, field));
      const int64_t offset = std::clamp<int64_t>(slice.offset(), 0, kRegionBytes);
      std::copy_n(fixture_.memory.get() + offset,
                  std::clamp<int64_t>(slice.length(), 0, kRegionBytes - offset),
                  expected_memory.data() + offset);
    }
    Require(std::equal(expected_memory.begin(), expected_memory.end(), fixture_.memory.get()),
            "a call writes only to its output slices");
    Require(!status.ok() ||
                static_cast<int64_t>(handler->response().ByteSizeLong()) < reserved_bytes_ + 16384,
            "the reservation covers the response");
  }

  // Returns an empty response if the upload fails.
  template <typename Response, typename Request>
  Response RunUpload(HandlerFactory make_handler, const std::vector<Request>& parts) {
    const std::unique_ptr<Handler> handler = make_handler(context_);
    const int64_t eviction_count = banks_.stats().eviction_count;
    absl::Status status;
    for (size_t i = 0; i < parts.size() && status.ok(); ++i)
      status = HandleRequest(*handler, parts[i]);
    if (status.ok()) status = RunWorkItem(handler->FinishStream());
    CheckStatus(status);
    Require(status.ok() || banks_.stats().eviction_count == eviction_count,
            "a rejected upload evicts no bank");
    Require(banks_.used_bytes() <= fixture_.options.bank_memory_bytes,
            "banks stay within bank_memory_bytes");
    return status.ok() ? static_cast<const Response&>(handler->response()) : Response();
  }

  void RunMlp(RequestGenerator& generator) {
    const auto load_bank = [this](const v1::LoadBankRequest& request) {
      return RunUpload<v1::LoadBankResponse>(MakeLoadBankHandler, std::vector{request}).bank().id();
    };
    RunUnaryCall(MakeMlpHandler, generator.MakeMlpRequest(load_bank));
  }

  void RunCalibratedQuantize(RequestGenerator& generator) {
    const auto load_hessian = [this](const v1::LoadHessianRequest& request) {
      return RunUpload<v1::LoadHessianResponse>(MakeLoadHessianHandler, std::vector{request})
          .hessian()
          .id();
    };
    RunUnaryCall(MakeQuantizeHandler, generator.MakeCalibratedRequest(load_hessian));
  }

  void CompareValidationWithLoad(const v1::QuantizedTensor& weights) {
    const absl::StatusOr<Layout> layout = wire::ReadLayout(weights);
    const std::string codes(weights.data());
    const std::string scales(weights.scales());
    const std::string global_scales(weights.global_scale());
    if (!layout.ok() || !layout->CheckBank().ok() || std::ssize(codes) != layout->code_bytes() ||
        std::ssize(scales) != layout->scale_bytes() ||
        std::ssize(global_scales) != layout->global_scale_bytes()) {
      return;
    }
    const auto as_bytes = [](const std::string& plane) {
      return reinterpret_cast<const uint8_t*>(plane.data());
    };
    const Planes planes{as_bytes(codes), as_bytes(scales), as_bytes(global_scales)};
    const absl::Status status = fixture_.backend->ValidateWeights(*layout, planes);
    Require(status == fixture_.backend->Load(*layout, planes).status(),
            "ValidateWeights returns the same status as Load", status);
  }

  Fixture& fixture_;
  FuzzInputReader& reader_;
  BankStore banks_{fixture_.options.bank_memory_bytes, /*max_count=*/reader_.PickOneOf({6, 6, 1})};
  BankStore hessians_{fixture_.options.work_memory_bytes};
  MemoryBudget upload_budget_{fixture_.options.work_memory_bytes, 0};
  WeightCatalog weights_{nullptr, *fixture_.backend, banks_, fixture_.budget};
  UploadRegistry uploads_{fixture_.options, upload_budget_};
  SocketTickets tickets_{std::chrono::seconds(1)};
  const HandlerContext context_{fixture_.options, *fixture_.backend, *fixture_.solver,
                                banks_,           hessians_,         fixture_.regions,
                                weights_,         uploads_,          tickets_};
  v1::Bank bank_;  // The most recently loaded bank.
  int64_t reserved_bytes_ = 0;
};

}  // namespace
}  // namespace narrowcast::server

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static narrowcast::server::Fixture fixture;
  narrowcast::FuzzInputReader reader(data, size);
  narrowcast::server::Session session(fixture, reader);
  for (int call_count = 0; call_count < 6 && !reader.empty(); ++call_count) session.RunRandomCall();
  return 0;
}
