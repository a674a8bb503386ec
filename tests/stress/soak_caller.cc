#include "tests/stress/soak_caller.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/proto_utils.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "narrowcast/element_error.h"
#include "narrowcast/wire/messages.h"

namespace narrowcast::soak {
namespace {

using Code = absl::StatusCode;
using google::protobuf::Message;

absl::Status MakeMismatchError() {
  return absl::DataLossError("the result differs from the idle server's");
}

template <typename T>
absl::Status CompareResult(const absl::StatusOr<T>& actual, const T& expected) {
  return !actual.ok() || *actual == expected ? actual.status() : MakeMismatchError();
}

Tensor SliceRows(const Tensor& matrix, int64_t first_row, int64_t count) {
  const int64_t bytes = std::ssize(matrix.data) / matrix.shape[0];
  const auto start = matrix.data.begin() + first_row * bytes;
  return {matrix.dtype, {count, matrix.shape[1]}, Bytes(start, start + count * bytes)};
}

Tensor MakeTridiagonalHessian(int64_t cols, float diagonal_value) {
  std::vector<float> values(cols * cols);
  for (int64_t i = 0; i < cols; ++i) {
    values[i * cols + i] = diagonal_value;
    if (i > 0) values[i * cols + i - 1] = values[(i - 1) * cols + i] = 1;
  }
  return {Dtype::kF32, {cols, cols}, Bytes(AsBytes(values).begin(), AsBytes(values).end())};
}

absl::Cord ToCord(const Bytes& bytes) {
  return absl::Cord(std::string(bytes.begin(), bytes.end()));
}

// Makes one attempt without the SDK, and cancels it after `timeout`. If `half_close` is false, the
// request stream stays open.
absl::Status RunRawCall(const client::Channel& channel, const char* method, const Message& request,
                        Message& response, absl::Duration timeout, bool half_close) {
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  channel.Authorize(context);
  const auto call =
      grpc::TemplatedGenericStub<Message, Message>(channel.get())
          .PrepareCall(&context, absl::StrCat("/narrowcast.v1.NarrowcastService/", method), &queue);
  const auto deadline = absl::ToChronoTime(absl::Now() + timeout);
  const auto wait_for_completion = [&] {
    void* tag = nullptr;
    bool ok = false;
    if (queue.AsyncNext(&tag, &ok, deadline) == grpc::CompletionQueue::GOT_EVENT) return;
    context.TryCancel();
    queue.Next(&tag, &ok);
  };
  call->StartCall(&queue);
  wait_for_completion();
  half_close ? call->WriteLast(request, {}, &queue) : call->Write(request, &queue);
  wait_for_completion();
  call->Read(&response, &queue);
  wait_for_completion();
  grpc::Status status;
  call->Finish(&status, &queue);
  wait_for_completion();
  return {static_cast<Code>(status.error_code()), status.error_message()};
}

absl::Status RunRawCast(const ClientConnections& connections, const Sample& sample,
                        absl::Duration timeout) {
  v1::CastRequest request;
  wire::WriteSpec(Dtype::kF32, sample.values.shape, request.mutable_input());
  request.mutable_input()->set_data(ToCord(sample.values.data));
  request.set_dtype("bf16");
  v1::CastResponse response;
  const absl::Status status =
      RunRawCall(connections.channel, "Cast", request, response, timeout, true);
  return !status.ok() || response.output().data() == ToCord(sample.bf16_values.data)
             ? status
             : MakeMismatchError();
}

absl::Status RunIncompleteUpload(const ClientConnections& connections, const Sample& sample,
                                 absl::Duration timeout) {
  v1::LoadBankRequest request;
  request.mutable_weights()->set_format(sample.weights.format);
  request.mutable_weights()->mutable_shape()->Assign(sample.weights.shape.begin(),
                                                     sample.weights.shape.end());
  request.mutable_weights()->set_data(ToCord(sample.weights.data));
  v1::LoadBankResponse response;
  const absl::Status status =
      RunRawCall(connections.channel, "LoadBank", request, response, timeout, false);
  return status.ok() ? MakeMismatchError() : status;
}

absl::Status QuantizeNan(const ClientConnections& connections, const Sample& sample,
                         uint32_t random_value, Timeout timeout) {
  Tensor corrupted = sample.values;
  const int64_t index = random_value % (std::ssize(corrupted.data) / 4);
  std::memset(&corrupted.data[4 * index], 0xFF, 4);
  absl::Status status =
      connections.client.Quantize(corrupted, sample.weights.format, {.timeout = timeout}).status();
  if (status.ok() || (absl::IsInvalidArgument(status) && FaultIndex(status) != index)) {
    return MakeMismatchError();
  }
  return status;
}

}  // namespace

std::vector<Sample> MakeSamples(const Client& client, int count) {
  std::mt19937 random(1);
  std::vector<Sample> samples(count);
  for (int i = 0; i < count; ++i) {
    const Shape shape = {i % 4 == 0 ? 200 : 48, i % 3 == 0 ? 512 : 128};
    std::vector<float> values(shape[0] * shape[1]);
    for (float& value : values) value = std::normal_distribution<float>()(random);
    Sample& sample = samples[i];
    sample.values = {Dtype::kF32, shape, Bytes(AsBytes(values).begin(), AsBytes(values).end())};
    sample.weights = client.Quantize(sample.values, kFormats[i % kFormats.size()].name).value();
    sample.dequantized = client.Dequantize(sample.weights).value();
    sample.bf16_values = client.Cast(sample.values, Dtype::kBf16).value();
    sample.linear_output = client.Linear(sample.values, sample.weights).value();
    sample.down =
        client.Quantize({Dtype::kF32, {shape[1], shape[0]}, sample.values.data}, "block_fp8")
            .value();
    sample.mlp_output = client
                            .Mlp(sample.values, {.up = client.Load(sample.weights).value(),
                                                 .down = client.Load(sample.down).value()})
                            .value();
    sample.hessian = MakeTridiagonalHessian(shape[1], static_cast<float>(2 + i));
    sample.calibrated =
        client
            .Quantize(sample.values, "nvfp4",
                      {.hessian = client.LoadHessian(sample.hessian, "nvfp4").value()})
            .value();
  }
  return samples;
}

void RunRandomCall(const ClientConnections& connections, const std::vector<Sample>& samples,
                   std::mt19937& random, ResultCounts& counts) {
  const size_t index = std::min(random() % samples.size(), random() % samples.size());
  const Sample& sample = samples[index];
  const Client& client = connections.client;
  const absl::Duration short_timeout = absl::Microseconds(50 << random() % 10);
  const Timeout timeout = random() % 8 == 0 ? Timeout(short_timeout) : std::nullopt;

  const auto record_result = [&](const char* kind, const absl::Status& status,
                                 std::vector<Code> allowed_codes) {
    if (timeout) allowed_codes.push_back(Code::kDeadlineExceeded);
    ++counts[std::ranges::contains(allowed_codes, status.code())
                 ? absl::StrCat(kind, ": ", absl::StatusCodeToString(status.code()))
                 : absl::StrCat(kFailurePrefix, kind, ": ", status)];
  };
  // Raw calls are not retried, so a full queue or a dropped connection is reported as an error.
  const std::vector<Code> raw_call_codes = {Code::kOk, Code::kCancelled, Code::kResourceExhausted,
                                            Code::kUnavailable};
  const auto run_linear = [&](const char* kind, int64_t row_count, const Weights& weights) {
    const auto first_row =
        static_cast<int64_t>(random() % (sample.values.shape[0] - row_count + 1));
    const auto actual = client.Linear(SliceRows(sample.values, first_row, row_count), weights,
                                      {.timeout = timeout});
    // Concurrent callers may evict the bank after every upload that the SDK retries.
    record_result(kind,
                  CompareResult(actual, SliceRows(sample.linear_output, first_row, row_count)),
                  {Code::kOk, Code::kNotFound});
  };
  switch (random() % 23) {
    case 0:
    case 1:
      return record_result(
          "quantize",
          CompareResult(client.Quantize(sample.values, sample.weights.format, {.timeout = timeout}),
                        sample.weights),
          {Code::kOk});
    case 2:
    case 3:
      return record_result("dequantize",
                           CompareResult(client.Dequantize(sample.weights, {.timeout = timeout}),
                                         sample.dequantized),
                           {Code::kOk});
    case 4:
      return record_result(
          "cast",
          CompareResult(client.Cast(sample.values, Dtype::kBf16, {.timeout = timeout}),
                        sample.bf16_values),
          {Code::kOk});
    case 5:
      return record_result("quantize a NaN", QuantizeNan(connections, sample, random(), timeout),
                           {Code::kInvalidArgument});
    case 6:
      return record_result("drop a bank", client.DropBank(connections.banks[index].id(), timeout),
                           {Code::kOk, Code::kNotFound});
    case 7:
    case 16:
    case 17:
    case 18:
      return record_result("raw cast", RunRawCast(connections, sample, absl::Minutes(1)),
                           raw_call_codes);
    case 8:
      return record_result("raw cast, cancelled", RunRawCast(connections, sample, short_timeout),
                           raw_call_codes);
    case 9:
      return record_result("incomplete upload",
                           RunIncompleteUpload(connections, sample, short_timeout), raw_call_codes);
    case 10:
      return run_linear("linear, inline weights", 2, sample.weights);
    case 11:
      return run_linear("linear, 40 rows", 40, connections.banks[index]);
    case 12:
    case 13:
    case 14: {
      const int64_t row_count = random() % 4 == 0 ? 40 : 1;
      const RemoteMlp weights{.up = connections.banks[index],
                              .down = connections.down_banks[index]};
      const auto actual =
          client.Mlp(SliceRows(sample.values, 2, row_count), weights, {.timeout = timeout});
      return record_result("mlp", CompareResult(actual, SliceRows(sample.mlp_output, 2, row_count)),
                           {Code::kOk, Code::kNotFound});
    }
    case 15: {
      const auto actual = client.Quantize(
          sample.values, "nvfp4", {.hessian = connections.hessians[index], .timeout = timeout});
      // The solver's workspace is a quarter of the work memory, which other callers may hold.
      return record_result("calibrated quantize", CompareResult(actual, sample.calibrated),
                           {Code::kOk, Code::kNotFound, Code::kResourceExhausted});
    }
    default:
      return run_linear("linear, 1 to 4 rows", 1 + static_cast<int64_t>(random() % 4),
                        connections.banks[index]);
  }
}

}  // namespace narrowcast::soak
