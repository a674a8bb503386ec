// The worker process of the Python drivers. Reads one JSON request per line and responds to it:
//
//   {"serve": true}                                          starts the server of stock.proto
//   {"stock": ADDRESS, "grow": BOOL, "bytes": N}             adds a unary call to that server
//   {"echo": NAME}                                           returns each packet on a unix socket
//   {"socket": NAME, "bytes": N}                             adds a round trip to that socket
//   {"upload": ADDRESS, "bytes": N}                          adds a Load and a DropBank
//   {"kernel": SPEC}                                         adds a call to the CPU backend
//   {"remote": SPEC, "server": ADDRESS, "path": P, "callers": N}   adds calls through the SDK
//   {"run": INDEX, "seconds": S}                             returns call count and latencies
//   {"run": INDEX, "seconds": S, "background": INDEX}        the same, under a background load
//   {"clear": true}                                          drops all workloads
#include <fcntl.h>
#include <grpcpp/grpcpp.h>
#include <sys/socket.h>

#include <future>
#include <iostream>
#include <nlohmann/json.hpp>
#include <thread>

#include "bench/transport/remote_workload.h"
#include "narrowcast/bench/workload.h"
#include "narrowcast/client.h"
#include "narrowcast/cpu_backend.h"
#include "narrowcast/platform/unix_socket.h"
#include "narrowcast/status_macros.h"
#include "stock.grpc.pb.h"

namespace narrowcast::bench {
namespace {

using Json = nlohmann::json;
using Payload = google::protobuf::BytesValue;

class StockService : public stock::Stock::Service {
 public:
  grpc::Status Shrink(grpc::ServerContext*, const Payload* request, Payload* response) override {
    response->mutable_value()->resize(request->value().size() / 4);
    return grpc::Status::OK;
  }
  grpc::Status Grow(grpc::ServerContext*, const Payload* request, Payload* response) override {
    response->mutable_value()->resize(request->value().size() * 4);
    return grpc::Status::OK;
  }
};

Callers MakeStockCaller(const Json& options) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  const std::shared_ptr<stock::Stock::Stub> stub = stock::Stock::NewStub(
      grpc::CreateCustomChannel(options["stock"], grpc::InsecureChannelCredentials(), arguments));
  Payload request;
  request.mutable_value()->assign(options["bytes"].get<size_t>(), 'x');
  return {[=, grow = options["grow"].get<bool>(), response = Payload()]() mutable {
    grpc::ClientContext context;
    const grpc::Status status = grow ? stub->Grow(&context, request, &response)
                                     : stub->Shrink(&context, request, &response);
    return status.ok() ? absl::OkStatus() : absl::UnavailableError(status.error_message());
  }};
}

// Serves each connection on a detached thread, with blocking system calls and nothing else.
absl::Status StartEchoServer(const std::string& name) {
  NC_ASSIGN_OR_RETURN(FileDescriptor listener, ListenUnixSocket(name));
  const auto echo_packets = [](const FileDescriptor& socket) {
    std::string packet(64 << 10, '\0');
    for (ssize_t size = 0; (size = recv(socket.get(), packet.data(), packet.size(), 0)) > 0;) {
      send(socket.get(), packet.data(), size, MSG_NOSIGNAL);
    }
  };
  fcntl(listener.get(), F_SETFL, 0);
  std::thread([echo_packets, listener = std::move(listener)] {
    while (FileDescriptor socket{accept(listener.get(), nullptr, nullptr)}) {
      std::thread(echo_packets, std::move(socket)).detach();
    }
  }).detach();
  return absl::OkStatus();
}

absl::StatusOr<Callers> MakeSocketCaller(const Json& options) {
  NC_ASSIGN_OR_RETURN(FileDescriptor file, ConnectUnixSocket(options["socket"].get<std::string>()));
  fcntl(file.get(), F_SETFL, 0);
  return Callers{[socket = std::make_shared<FileDescriptor>(std::move(file)),
                  packet = std::string(options["bytes"].get<size_t>(), 'x')]() mutable {
    send(socket->get(), packet.data(), packet.size(), MSG_NOSIGNAL);
    if (recv(socket->get(), packet.data(), packet.size(), 0) > 0) return absl::OkStatus();
    return absl::UnavailableError("the echo server closed the socket");
  }};
}

absl::StatusOr<Callers> MakeUploadCaller(const Json& options) {
  NC_ASSIGN_OR_RETURN(const Client client, Client::Connect(options["upload"].get<std::string>()));
  const int64_t bytes = options["bytes"];
  const Quantized weights{"mxfp8", {bytes / 4096, 4096}, {}, Bytes(bytes), Bytes(bytes / 32)};
  return Callers{[=]() -> absl::Status {
    NC_ASSIGN_OR_RETURN(const RemoteBank bank, client.Load(weights));
    return client.DropBank(bank.id());
  }};
}

class Worker {
 public:
  absl::StatusOr<Json> HandleRequest(const Json& request) {
    if (request.contains("serve")) {
      int port = 0;
      server_ = grpc::ServerBuilder()
                    .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                    .SetMaxReceiveMessageSize(-1)
                    .RegisterService(&service_)
                    .BuildAndStart();
      return Json{{"address", "127.0.0.1:" + std::to_string(port)}};
    }
    if (request.contains("echo")) {
      NC_RETURN_IF_ERROR(StartEchoServer(request["echo"]));
      return Json::object();
    }
    if (request.contains("run")) {
      NC_ASSIGN_OR_RETURN(const LoadStats load, RunWorkload(request));
      return Json{{"calls", load.call_count},
                  {"seconds", load.seconds},
                  {"p50", load.p50},
                  {"p99", load.p99}};
    }
    if (request.contains("clear")) {
      workloads_.clear();
      return Json::object();
    }
    NC_ASSIGN_OR_RETURN(workloads_.emplace_back(), MakeCallers(request));
    return Json{{"index", workloads_.size() - 1}};
  }

 private:
  absl::StatusOr<Callers> MakeCallers(const Json& request) {
    if (request.contains("stock")) return MakeStockCaller(request);
    if (request.contains("socket")) return MakeSocketCaller(request);
    if (request.contains("upload")) return MakeUploadCaller(request);
    const bool remote = request.contains("remote");
    NC_ASSIGN_OR_RETURN(const Spec spec,
                        ParseSpec(request[remote ? "remote" : "kernel"].get<std::string>()));
    if (remote) {
      NC_ASSIGN_OR_RETURN(const auto path, ParseTransferPath(request["path"].get<std::string>()));
      NC_ASSIGN_OR_RETURN(RemoteWorkload workload,
                          MakeRemoteWorkload(request["server"], spec, path, request["callers"]));
      return std::move(workload.callers);
    }
    if (!backend_) {
      NC_ASSIGN_OR_RETURN(backend_, MakeCpuBackend({}));
    }
    NC_ASSIGN_OR_RETURN(Workload workload, MakeWorkload(*backend_, spec));
    return Callers{std::move(workload.run)};
  }

  absl::StatusOr<LoadStats> RunWorkload(const Json& request) {
    const Callers& callers = workloads_.at(request["run"]);
    if (!request.contains("background")) return RunLoadFor(callers, request["seconds"]);
    auto background = std::async(std::launch::async, [&] {
      return RunLoadFor(workloads_.at(request["background"]), request["seconds"]);
    });
    absl::StatusOr<LoadStats> load = RunLoad(callers, [&] {
      return background.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
    });
    NC_RETURN_IF_ERROR(background.get().status());
    return load;
  }

  StockService service_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Backend> backend_;
  std::vector<Callers> workloads_;
};

}  // namespace
}  // namespace narrowcast::bench

int main() {
  using narrowcast::bench::Json;
  narrowcast::bench::Worker worker;
  for (std::string line; std::getline(std::cin, line);) {
    const absl::StatusOr<Json> result = worker.HandleRequest(Json::parse(line));
    const Json json = result.ok() ? *result : Json{{"error", result.status().ToString()}};
    std::cout << json << '\n' << std::flush;
  }
}
