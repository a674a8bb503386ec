// Tests call sockets without the SDK.
#include <sys/socket.h>

#include <fstream>
#include <future>
#include <list>

#include "absl/strings/str_cat.h"
#include "narrowcast/platform/unix_socket.h"
#include "narrowcast/wire/status.h"
#include "tests/server/spy_backend.h"
#include "tests/server/stub_client.h"
#include "tests/server/test_data.h"

namespace narrowcast {
namespace {

class CallSocket {
 public:
  explicit CallSocket(const v1::CreateSocketTicketResponse& ticket)
      : socket_(ConnectUnixSocket(ticket.socket()).value()) {
    Send(ticket.ticket());
    status_ = Receive().status();
  }
  explicit CallSocket(const StubClient& client)
      : CallSocket(client.Call(&Stub::CreateSocketTicket).value()) {}

  const absl::Status& status() const { return status_; }

  void Send(const std::string& packet) const {
    send(socket_.get(), packet.data(), packet.size(), MSG_NOSIGNAL);
  }
  void Send(v1::SocketMethod method, const google::protobuf::Message& request) const {
    Send(static_cast<char>(method) + request.SerializeAsString());
  }

  // Returns the serialized response. The end of the stream is ABORTED.
  absl::StatusOr<std::string> Receive() const {
    std::string packet(256 << 10, '\0');
    EXPECT_TRUE(socket_.IsReadable(absl::Seconds(60)));
    packet.resize(std::max<ssize_t>(recv(socket_.get(), packet.data(), packet.size(), 0), 0));
    if (packet.empty()) return absl::AbortedError("closed");
    if (packet.front() == 0) return packet.substr(1);
    v1::SocketError error;
    EXPECT_TRUE(error.ParseFromString(packet.substr(1)));
    absl::Status status(static_cast<absl::StatusCode>(packet.front()), error.message());
    for (const auto& [key, value] : error.trailers()) wire::ApplyTrailer(key, value, status);
    return status;
  }

  absl::StatusOr<std::string> Call(v1::SocketMethod method,
                                   const google::protobuf::Message& request) const {
    Send(method, request);
    return Receive();
  }

 private:
  FileDescriptor socket_;
  absl::Status status_;
};

v1::CastRequest MakeByteCast(int64_t element_count, const char* dtype = "f32") {
  v1::CastRequest request;
  *request.mutable_input() =
      MakeTensorMessage({Dtype::kU8, {element_count}, Bytes(element_count, 200)});
  request.set_dtype(dtype);
  return request;
}

TEST(CallSocketTest, ReturnsSameResponsesAsGrpc) {
  const TestServer server(MakeCpuBackend().value());
  const StubClient client(server);
  const CallSocket socket(client);
  const auto expect_same_response = [&](v1::SocketMethod method, auto rpc, const auto& request) {
    auto expected = client.Call(rpc, request).value();
    EXPECT_EQ(socket.Call(method, request).value(), expected.SerializeAsString());
    return expected;
  };
  expect_same_response(v1::SOCKET_METHOD_CAST, &Stub::Cast, MakeByteCast(40'000));
  v1::QuantizeRequest quantize;
  *quantize.mutable_input() = MakeTensorMessage(MakeRandomF32({64, 64}));
  quantize.set_format("nvfp4");
  v1::DequantizeRequest dequantize;
  *dequantize.mutable_input() =
      expect_same_response(v1::SOCKET_METHOD_QUANTIZE, &Stub::Quantize, quantize).output();
  expect_same_response(v1::SOCKET_METHOD_DEQUANTIZE, &Stub::Dequantize, dequantize);
  v1::LoadBankRequest upload;
  *upload.mutable_weights() = dequantize.input();
  const std::string id = client.Upload(&Stub::LoadBank, {upload})->bank().id();
  for (const int64_t row_count : {1, 30, 200}) {
    v1::PlanarLinearRequest linear;
    linear.set_bank(id);
    *linear.mutable_activations() = MakeTensorMessage(MakeRandomF32({row_count, 64}));
    expect_same_response(v1::SOCKET_METHOD_PLANAR_LINEAR, &Stub::PlanarLinear, linear);
  }
  EXPECT_THAT(socket.Call(v1::SOCKET_METHOD_MLP, v1::MlpRequest()),
              FailsWith(kInvalidArgument, "activations.dtype"));
}

TEST(CallSocketTest, ReportsErrorsWithTrailersAndStaysOpen) {
  const TestServer server(MakeCpuBackend().value(), {.max_message_bytes = 8192});
  const CallSocket socket{StubClient(server)};
  const absl::Status overflow = socket.Call(v1::SOCKET_METHOD_CAST, MakeByteCast(4, "i8")).status();
  EXPECT_TRUE(absl::IsInvalidArgument(overflow));
  EXPECT_EQ(FaultIndex(overflow), 0);
  EXPECT_THAT(socket.Call(v1::SOCKET_METHOD_CAST, MakeByteCast(9000, "u8")),
              FailsWith(kResourceExhausted, "over the limit of 8192"));
  EXPECT_THAT(socket.Call(v1::SOCKET_METHOD_CAST, MakeByteCast(2000)),
              FailsWith(kResourceExhausted, "limit of 7168"));
  socket.Send("\x05\xff\xff");
  EXPECT_THAT(socket.Receive(), FailsWith(kInvalidArgument, "not a valid"));
  socket.Send("\x06");
  EXPECT_THAT(socket.Receive(), FailsWith(absl::StatusCode::kUnimplemented, "got 6"));
  EXPECT_TRUE(socket.Call(v1::SOCKET_METHOD_CAST, MakeByteCast(1792)).ok());
  EXPECT_TRUE(server.WaitUntilIdle());
}

TEST(CallSocketTest, AcceptsEachTicketOnce) {
  const TestServer server(MakeCpuBackend().value());
  v1::CreateSocketTicketResponse ticket =
      StubClient(server).Call(&Stub::CreateSocketTicket).value();
  EXPECT_EQ(CallSocket(ticket).status(), absl::OkStatus());
  EXPECT_TRUE(absl::IsUnauthenticated(CallSocket(ticket).status()));
  ticket.set_ticket("unknown");
  EXPECT_TRUE(absl::IsUnauthenticated(CallSocket(ticket).status()));
}

TEST(CallSocketTest, ExpiresTicketsAndIdleSockets) {
  const TestServer server(MakeCpuBackend().value(), {.stall_timeout = absl::Milliseconds(500)});
  const StubClient client(server);
  const auto unused_ticket = client.Call(&Stub::CreateSocketTicket).value();
  const CallSocket socket(client);
  ASSERT_EQ(socket.status(), absl::OkStatus());
  EXPECT_TRUE(absl::IsAborted(socket.Receive().status()));
  EXPECT_TRUE(absl::IsUnauthenticated(CallSocket(unused_ticket).status()));
  EXPECT_TRUE(WaitUntil([&] { return server.usage().long_lived_bytes == 0; }));
}

TEST(CallSocketTest, OffersNoSocketBehindProxyOrWithoutSharedMemory) {
  const TestServer server(MakeCpuBackend().value());
  const StubClient proxy(server, {{"narrowcast-client", "a"}});
  EXPECT_EQ(proxy.Call(&Stub::CreateSocketTicket)->socket(), "");
  const TestServer unshared_server(MakeCpuBackend().value(), {.shared_memory = false});
  EXPECT_EQ(StubClient(unshared_server).Call(&Stub::CreateSocketTicket)->socket(), "");
}

TEST(CallSocketTest, NeedsTokenAndClosesWhenItIsRevoked) {
  const std::string path = absl::StrCat(testing::TempDir(), "socket-token-", getpid());
  std::ofstream(path) << "the-first-long-token\n";
  const TestServer server(MakeCpuBackend().value(),
                          {.token_file = path, .refresh_interval = absl::Milliseconds(5)});
  EXPECT_TRUE(absl::IsUnauthenticated(StubClient(server).Call(&Stub::CreateSocketTicket).status()));
  const CallSocket socket(StubClient(server, {{"authorization", "Bearer the-first-long-token"}}));
  const auto call_cast = [&] {
    return socket.Call(v1::SOCKET_METHOD_CAST, MakeByteCast(4)).status();
  };
  EXPECT_EQ(call_cast(), absl::OkStatus());
  std::ofstream(path) << "the-second-long-token\n";
  EXPECT_TRUE(WaitUntil([&] { return absl::IsUnauthenticated(call_cast()); }));
  EXPECT_TRUE(absl::IsAborted(socket.Receive().status()));
  std::remove(path.c_str());
}

TEST(CallSocketTest, CountsAsOpenStreamOfItsGrpcClient) {
  const TestServer server(MakeCpuBackend().value(), {.work_memory_bytes = 128 << 20});
  const StubClient client(server);
  std::list<CallSocket> sockets;
  for (int i = 0; i < 4; ++i) EXPECT_EQ(sockets.emplace_back(client).status(), absl::OkStatus());
  EXPECT_THAT(CallSocket(client).status(),
              FailsWith(kResourceExhausted, "limit of 4 open streams"));
  EXPECT_EQ(server.usage().socket_count, 4);
  sockets.clear();
  EXPECT_TRUE(WaitUntil([&] { return server.usage().long_lived_bytes == 0; }));
}

TEST(CallSocketTest, QueuesCallsBeyondWorkersAndCancelsThemOnClose) {
  const auto backend = std::make_shared<SpyBackend>();
  const TestServer server(backend, {.workers = 1});
  const StubClient client(server);
  const CallSocket running(client), queued(client);
  std::optional<CallSocket> cancelled(client);
  backend->SetBlocked(true);
  running.Send(v1::SOCKET_METHOD_CAST, MakeByteCast(20'000));
  EXPECT_TRUE(WaitUntil([&] { return backend->call_count == 1; }));
  queued.Send(v1::SOCKET_METHOD_CAST, MakeByteCast(20'000));
  cancelled->Send(v1::SOCKET_METHOD_CAST, MakeByteCast(20'000));
  EXPECT_TRUE(WaitUntil([&] { return server.usage().queued_calls == 2; }));
  cancelled.reset();
  // The thread that detects the close also accepts this socket, and does so afterwards.
  EXPECT_EQ(CallSocket(client).status(), absl::OkStatus());
  backend->SetBlocked(false);
  EXPECT_TRUE(running.Receive().ok());
  EXPECT_TRUE(queued.Receive().ok());
  EXPECT_TRUE(server.WaitUntilIdle());
  EXPECT_EQ(backend->call_count, 2);
}

TEST(CallSocketTest, BatchesCallsThatArriveDuringMultiplication) {
  const auto backend = std::make_shared<SpyBackend>();
  const TestServer server(backend);
  const StubClient client(server);
  const Quantized weights = server.Connect().Quantize(MakeRandomF32({1024, 512}), "mxfp8").value();
  v1::PlanarLinearRequest request;
  request.set_bank(client.Upload(&Stub::LoadBank, {MakeUploadRequest(weights)})->bank().id());
  *request.mutable_activations() = MakeTensorMessage(MakeRandomF32({1, 512}));
  const std::string expected = client.Call(&Stub::PlanarLinear, request)->SerializeAsString();
  backend->call_count = 0;
  backend->SetBlocked(true);
  std::list<CallSocket> sockets;
  for (int i = 0; i < 4; ++i) {
    sockets.emplace_back(client).Send(v1::SOCKET_METHOD_PLANAR_LINEAR, request);
    EXPECT_TRUE(
        WaitUntil([&] { return backend->call_count == 1 && server.usage().queued_calls == i; }));
  }
  backend->SetBlocked(false);
  for (const CallSocket& socket : sockets) EXPECT_EQ(socket.Receive().value(), expected);
  EXPECT_EQ(backend->max_batch_size, 3);
}

TEST(CallSocketTest, StopClosesIdleSocketAndFinishesRunningCall) {
  const auto backend = std::make_shared<SpyBackend>();
  TestServer server(backend, {.drain_timeout = absl::Minutes(1)});
  const CallSocket idle{StubClient(server)}, running{StubClient(server)};
  backend->SetBlocked(true);
  running.Send(v1::SOCKET_METHOD_CAST, MakeByteCast(4));
  EXPECT_TRUE(WaitUntil([&] { return backend->call_count == 1; }));
  const auto stopped = std::async(std::launch::async, [&] { server.Stop(); });
  EXPECT_TRUE(absl::IsAborted(idle.Receive().status()));
  backend->SetBlocked(false);
  EXPECT_TRUE(running.Receive().ok());
  EXPECT_TRUE(absl::IsAborted(running.Receive().status()));
  stopped.wait();
}

}  // namespace
}  // namespace narrowcast
