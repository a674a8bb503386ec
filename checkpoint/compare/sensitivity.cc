#include "narrowcast/sensitivity.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <nlohmann/json.hpp>
#include <string>

#include "checkpoint/json_files.h"
#include "checkpoint/safetensors/file.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast {
namespace {

using checkpoint::MakeError;

// Throws nlohmann::json::exception if a key is missing or has the wrong type.
absl::StatusOr<SensitivityRanking> ParseSensitivities(const nlohmann::json& json,
                                                      const Checkpoint& checkpoint) {
  if (json.at("version") != 1) return MakeError("version must be 1");
  NC_ASSIGN_OR_RETURN(const Format* format, ParseFormat(json.at("format").get<std::string>()));
  SensitivityRanking ranking{format};
  double total_sensitivity = 0;
  double total_elements = 0;
  for (const nlohmann::json& entry : json.at("groups")) {
    SensitivityGroup group{.sensitivity = entry.at("sensitivity").get<double>()};
    for (const std::string& name : entry.at("tensors").get<std::vector<std::string>>()) {
      const Weight* weight = checkpoint.Find(name);
      if (weight == nullptr) return MakeError("the checkpoint has no tensor %s", Quote(name));
      group.weights.push_back(weight);
      group.element_fraction += static_cast<double>(weight->element_count());
    }
    if (group.weights.empty()) return MakeError("group %d has no tensors", ranking.groups.size());
    total_sensitivity += group.sensitivity;
    total_elements += group.element_fraction;
    if (group.sensitivity < 0 || !std::isfinite(total_sensitivity)) {
      return MakeError("sensitivities must be non-negative with a finite sum, got %g for %s",
                       group.sensitivity, Quote(group.weights.front()->name));
    }
    ranking.groups.push_back(std::move(group));
  }
  if (ranking.groups.empty()) return MakeError("groups is empty");
  for (SensitivityGroup& group : ranking.groups) {
    if (total_sensitivity > 0) group.loss_fraction = group.sensitivity / total_sensitivity;
    if (total_elements > 0) group.element_fraction /= total_elements;
  }
  std::ranges::stable_sort(ranking.groups, std::greater(), &SensitivityGroup::sensitivity);
  return ranking;
}

}  // namespace

absl::StatusOr<SensitivityRanking> ReadSensitivities(const std::filesystem::path& path,
                                                     const Checkpoint& checkpoint) {
  const auto make_error = [&](std::string_view reason) {
    return MakeError("%s: %s; `narrowcast-torch quantize` writes a model's sensitivity file",
                     Quote(path.string()), reason);
  };
  NC_ASSIGN_OR_RETURN(const FileRange file, checkpoint::GetFileRange("", path));
  if (file.bytes > checkpoint::kMaxJsonBytes) {
    return make_error(absl::StrFormat("its size of %d bytes exceeds the limit of %d", file.bytes,
                                      checkpoint::kMaxJsonBytes));
  }
  std::vector<uint8_t> bytes(file.bytes);
  NC_RETURN_IF_ERROR(file.Read(0, absl::MakeSpan(bytes)));
  try {
    auto ranking = ParseSensitivities(nlohmann::json::parse(bytes), checkpoint);
    return ranking.ok() ? ranking : make_error(ranking.status().message());
  } catch (const nlohmann::json::exception& exception) {
    return make_error(Quote(exception.what()));
  }
}

}  // namespace narrowcast
