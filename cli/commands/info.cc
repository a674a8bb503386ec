#include <print>

#include "absl/strings/str_join.h"
#include "cli/commands/command.h"
#include "cli/flags/server_flags.h"
#include "cli/output/formatting.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::cli {
namespace {

Json ToJson(const ServerInfo& info, const std::vector<BankInfo>& banks) {
  Json rows = Json::array();
  for (const auto& [id, layout, bytes, name] : banks) {
    rows.push_back({{"id", id},
                    {"format", layout.format().name},
                    {"shape", layout.shape()},
                    {"block", {layout.grid().block.rows, layout.grid().block.cols}},
                    {"resident_bytes", bytes}});
  }
  Json checkpoints = Json::array();
  for (const auto& [prefix, tensor_count, changed] : info.checkpoints) {
    checkpoints.push_back(
        {{"prefix", prefix}, {"tensor_count", tensor_count}, {"changed", changed}});
  }
  return {{"version", info.version},
          {"device", info.device},
          {"device_name", info.device_name},
          {"limits",
           {{"max_message_bytes", info.max_message_bytes},
            {"piece_bytes", info.piece_bytes},
            {"work_memory_bytes", info.work_memory_bytes},
            {"bank_memory_bytes", info.bank_memory_bytes},
            {"max_waiting_calls", info.max_waiting_calls},
            {"max_elements", info.max_elements},
            {"max_banks", info.max_banks},
            {"max_streams", info.max_streams},
            {"max_connections", info.max_connections}}},
          {"formats", info.formats},
          {"dtypes", info.dtypes},
          {"checkpoints", checkpoints},
          {"reload_count", info.reload_count},
          {"banks", rows}};
}

void PrintInfo(const ServerInfo& info, const std::vector<BankInfo>& banks) {
  int64_t used_bytes = 0;
  for (const BankInfo& bank : banks) used_bytes += bank.resident_bytes;
  std::println("version      {}", info.version);
  std::println("device       {} ({})", info.device, info.device_name);
  std::println("formats      {}", absl::StrJoin(info.formats, " "));
  std::println("dtypes       {}", absl::StrJoin(info.dtypes, " "));
  std::println("messages     up to {}; chunks of {}", FormatSize(info.max_message_bytes),
               FormatSize(info.piece_bytes));
  std::println("limits       {} elements per tensor, {} banks, {} waiting calls", info.max_elements,
               info.max_banks, info.max_waiting_calls);
  std::println("connections  up to {}, with {} calls each", info.max_connections, info.max_streams);
  std::println("work memory  {}", FormatSize(info.work_memory_bytes));
  std::println("bank memory  {}", FormatSize(info.bank_memory_bytes));
  for (const auto& [prefix, tensor_count, changed] : info.checkpoints) {
    std::println("checkpoint   {} tensors with the prefix {}{}", tensor_count, Quote(prefix),
                 changed ? "; a file has changed, so send the server SIGHUP" : "");
  }
  std::println("banks        {}, in {}", banks.size(), FormatSize(used_bytes));
  for (const auto& [id, layout, bytes, name] : banks) {
    std::println("  {}  {} {}  {}", id, layout.format().name, FormatShape(layout.shape()),
                 FormatSize(bytes));
  }
}

class InfoCommand : public Command {
 public:
  void AddFlags(CLI::App& app) override {
    server_.AddFlags(app);
    AddJsonFlag(app, json_);
  }

  absl::Status Run() override {
    NC_ASSIGN_OR_RETURN(const Client client, server_.Connect());
    NC_ASSIGN_OR_RETURN(const std::vector<BankInfo> banks, client.ListBanks());
    json_ ? PrintJson(ToJson(client.info(), banks)) : PrintInfo(client.info(), banks);
    return absl::OkStatus();
  }

 private:
  ServerFlags server_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> MakeInfoCommand() { return std::make_unique<InfoCommand>(); }

}  // namespace narrowcast::cli
