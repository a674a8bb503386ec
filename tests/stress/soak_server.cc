#include "tests/stress/soak_server.h"

#include <spdlog/spdlog.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>

#include "narrowcast/cpu_backend.h"

namespace narrowcast::soak {
namespace {

// Returns the resident anonymous and shared memory, which excludes file-backed pages.
int64_t GetResidentDataBytes() {
  std::ifstream status("/proc/self/status");
  int64_t total_bytes = 0;
  for (std::string key; status >> key;) {
    int64_t kib = 0;
    if ((key == "RssAnon:" || key == "RssShmem:") && status >> kib) total_bytes += kib << 10;
  }
  return total_bytes;
}

// Responds to each byte on `control_socket` with ProcessStats, until the socket closes.
void RunServer(int control_socket) {
  ConfigureMalloc();
  spdlog::set_level(spdlog::level::warn);
  const auto server =
      Server::Start(MakeCpuBackend({.threads = 2}).value(), {.listen = {"127.0.0.1:0"},
                                                             .token = kToken,
                                                             .solver_threads = 1,
                                                             .max_message_bytes = 1 << 20,
                                                             .work_memory_bytes = 16 << 20,
                                                             .max_waiting_calls = kMaxWaitingCalls,
                                                             .max_banks = kMaxResidentBanks})
          .value();
  const std::string& address = server->addresses().front();
  for (char request_byte = 0; recv(control_socket, &request_byte, 1, 0) == 1;) {
    const ProcessStats stats{
        std::stoi(address.substr(address.rfind(':') + 1)), server->usage(), GetResidentDataBytes(),
        std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {})};
    send(control_socket, &stats, sizeof(stats), MSG_NOSIGNAL);
  }
}

}  // namespace

ServerProcess::ServerProcess() {
  int sockets[2] = {};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) != 0)
    throw std::runtime_error("socketpair failed");
  process_id_ = fork();
  control_socket_ = FileDescriptor(sockets[process_id_ == 0]);
  close(sockets[process_id_ != 0]);
  if (process_id_ != 0) return;
  RunServer(control_socket_.get());
  std::exit(0);
}

ProcessStats ServerProcess::GetStats() const {
  ProcessStats stats{};
  if (send(control_socket_.get(), "?", 1, MSG_NOSIGNAL) != 1 ||
      recv(control_socket_.get(), &stats, sizeof(stats), 0) != sizeof(stats)) {
    throw std::runtime_error("the server process has exited");
  }
  return stats;
}

int ServerProcess::Stop() {
  control_socket_ = FileDescriptor();
  int status = -1;
  waitpid(process_id_, &status, 0);
  return status;
}

}  // namespace narrowcast::soak
