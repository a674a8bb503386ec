#include <algorithm>
#include <map>
#include <print>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "cli/commands/command.h"
#include "cli/output/formatting.h"
#include "narrowcast/checkpoint.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::cli {
namespace {

struct TensorTotals {
  int64_t tensor_count = 0;
  int64_t element_count = 0;
  int64_t bytes = 0;
};

// Returns the dtype name for a dense weight.
std::string GetFormatName(const Weight& weight) {
  if (weight.layout) return std::string(weight.stored_format_name());
  const std::optional<Dtype> dtype = ParseStoredDtype(weight.data.dtype);
  return dtype ? ToString(*dtype) : absl::AsciiStrToLower(weight.data.dtype);
}

std::map<std::string, TensorTotals> SumByFormat(const Checkpoint& checkpoint) {
  std::map<std::string, TensorTotals> totals;
  for (const Weight& weight : checkpoint.weights()) {
    TensorTotals& total = totals[GetFormatName(weight)];
    ++total.tensor_count;
    total.element_count += weight.element_count();
    total.bytes += weight.stored_bytes();
  }
  return totals;
}

Json ToJson(const Checkpoint& checkpoint) {
  Json shards = Json::array(), tensors = Json::array(), totals = Json::array();
  for (const auto& shard : checkpoint.shards()) {
    shards.push_back(
        {{"name", shard->name}, {"bytes", shard->bytes}, {"metadata", shard->metadata}});
  }
  for (const Weight& weight : checkpoint.weights()) {
    Json& row = tensors.emplace_back(Json{{"name", weight.name},
                                          {"format", GetFormatName(weight)},
                                          {"shape", weight.shape},
                                          {"bytes", weight.stored_bytes()},
                                          {"shard", weight.data.file->name}});
    if (weight.layout) {
      row["block"] = {weight.layout->grid().block.rows, weight.layout->grid().block.cols};
      row["convention"] = weight.convention;
    }
    if (!weight.error_message.empty()) row["fault"] = weight.error_message;
  }
  for (const auto& [format, total] : SumByFormat(checkpoint)) {
    totals.push_back({{"format", format},
                      {"tensors", total.tensor_count},
                      {"elements", total.element_count},
                      {"bytes", total.bytes}});
  }
  return {{"shards", shards}, {"tensors", tensors}, {"totals", totals}};
}

void PrintCheckpoint(const Checkpoint& checkpoint) {
  std::println("{:22} {:20} {:>10}  {}", "format", "shape", "size", "name");
  int64_t bytes = 0;
  for (const Weight& weight : checkpoint.weights()) {
    const std::string block = weight.layout ? " " + FormatBlock(weight.layout->grid().block) : "";
    const std::string annotation = weight.layout ? absl::StrCat("  (", weight.convention, ")")
                                   : weight.error_message.empty() ? ""
                                                                  : "  UNREADABLE";
    std::println("{:22} {:20} {:>10}  {}{}", GetFormatName(weight) + block,
                 FormatShape(weight.shape), FormatSize(weight.stored_bytes()), Quote(weight.name),
                 annotation);
    bytes += weight.stored_bytes();
  }
  std::println("\n{:14} {:>8} {:>16} {:>10}   bits", "format", "tensors", "elements", "size");
  for (const auto& [format, total] : SumByFormat(checkpoint)) {
    std::println("{:14} {:8} {:16} {:>10} {:6.2f}", format, total.tensor_count, total.element_count,
                 FormatSize(total.bytes),
                 8.0 * total.bytes / std::max<int64_t>(total.element_count, 1));
  }
  const size_t file_count = checkpoint.shards().size();
  std::println("\n{} in {} file{}", FormatSize(bytes), file_count, file_count == 1 ? "" : "s");
}

class InspectCommand : public Command {
 public:
  void AddFlags(CLI::App& app) override {
    AddInputArgument(app, path_);
    AddJsonFlag(app, json_);
  }

  absl::Status Run() override {
    NC_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::OpenLenient(path_));
    json_ ? PrintJson(ToJson(checkpoint)) : PrintCheckpoint(checkpoint);
    return checkpoint.CheckWeights();
  }

 private:
  std::string path_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> MakeInspectCommand() { return std::make_unique<InspectCommand>(); }

}  // namespace narrowcast::cli
