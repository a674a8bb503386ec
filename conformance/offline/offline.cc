#include "narrowcast/conformance/offline.h"

#include <algorithm>
#include <deque>
#include <fstream>
#include <ranges>
#include <string>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "directory_implementation.h"
#include "narrowcast/conformance/test_data.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::conformance {
namespace {

namespace fs = std::filesystem;

constexpr char kManifestName[] = "manifest.json";

// `kind` is "inputs", "expected" or "outputs".
std::string GetFileName(const Case& test, std::string_view kind) {
  return absl::StrCat(absl::StrReplaceAll(test.name, {{"/", "."}}), ".", kind, ".safetensors");
}

// Owns copies of tensors so that they outlive their call.
class TensorCopies {
 public:
  void AddTensors(const std::vector<StoredTensor>& tensors) {
    for (StoredTensor tensor : tensors) {
      tensor.data = bytes_.emplace_back(tensor.data.begin(), tensor.data.end());
      tensors_.push_back(std::move(tensor));
    }
  }
  absl::Status WriteFile(const fs::path& path) const { return WriteSafetensors(path, tensors_); }

 private:
  std::deque<Bytes> bytes_;
  std::vector<StoredTensor> tensors_;
};

// Appends the case to `entries`, unless all of its calls are expected to fail.
absl::Status ExportCase(const Case& test, uint64_t seed, const CallFilter& filter,
                        const fs::path& directory, Json& entries) {
  TensorCopies inputs;
  TensorCopies expected;
  Json calls = Json::array();
  DirectoryImplementation implementation([&](const RecordedCall& call) {
    inputs.AddTensors(call.inputs);
    expected.AddTensors(call.outputs);
    calls.push_back(call.entry);
    return absl::OkStatus();
  });
  const CaseResult result = RunCase(test, implementation, seed, filter);
  if (!result.failure.empty()) {
    return absl::InternalError("the reference fails " + test.name + ": " + result.failure);
  }
  if (calls.empty()) return absl::OkStatus();
  Json entry = {{"name", test.name}};
  for (const char* kind : {"inputs", "expected", "outputs"}) entry[kind] = GetFileName(test, kind);
  entry["calls"] = std::move(calls);
  entries.push_back(std::move(entry));
  NC_RETURN_IF_ERROR(inputs.WriteFile(directory / GetFileName(test, "inputs")));
  return expected.WriteFile(directory / GetFileName(test, "expected"));
}

// A check regenerates the inputs from the seed, so they must equal the stored inputs.
absl::Status ReadOutputs(const RecordedCall& call, const SafetensorsFile& inputs,
                         const SafetensorsFile& outputs) {
  for (const StoredTensor& generated : call.inputs) {
    const StoredTensor* stored = inputs.Find(generated.name);
    if (stored != nullptr && stored->data == generated.data) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "input tensor ", generated.name, " differs from this version's; export again"));
  }
  for (const auto& [expected, buffer] : std::views::zip(call.outputs, call.buffers)) {
    const StoredTensor* stored = outputs.Find(expected.name);
    if (stored == nullptr || stored->data.size() != expected.data.size()) {
      return absl::NotFoundError(absl::StrFormat("the outputs file has no tensor %s of %d bytes",
                                                 expected.name, expected.data.size()));
    }
    std::ranges::copy(stored->data, buffer);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int64_t> ExportCases(absl::Span<const Case> cases, uint64_t seed,
                                    const CallFilter& filter, const fs::path& directory) {
  std::error_code error;
  fs::create_directories(directory, error);
  if (error || !fs::is_empty(directory, error)) {
    const std::string reason = error ? error.message() : "the directory is not empty";
    return absl::InvalidArgumentError("cannot export to " + Quote(directory.string()) + ": " +
                                      reason);
  }
  Json entries = Json::array();
  for (const Case& test : cases)
    NC_RETURN_IF_ERROR(ExportCase(test, seed, filter, directory, entries));
  if (entries.empty()) {
    return absl::InvalidArgumentError("nothing to export: no selected call is expected to succeed");
  }
  // The manifest is written last, so an interrupted export has no manifest.
  Json json = {{"format_version", kSuiteVersion}, {"seed", seed}};
  for (const CallKind call : filter.calls) json["calls"] += kCallNames[std::to_underlying(call)];
  for (const Rule rule : filter.rules) json["rules"] += ToString(rule);
  json["cases"] = entries;
  const std::string path = directory / kManifestName;
  std::ofstream file(path);
  file << json.dump(1) << '\n';
  file.close();
  if (!file) return absl::InternalError("cannot write " + Quote(path));
  return std::ssize(entries);
}

absl::StatusOr<Manifest> ReadManifest(const fs::path& directory) {
  const std::string path = directory / kManifestName;
  const auto make_error = [&](const std::string& reason) {
    return absl::InvalidArgumentError(Quote(path) + " " + reason + "; create it with --export");
  };
  std::error_code error;
  if (!fs::is_regular_file(path, error)) return make_error("is missing");
  try {
    const Json json = Json::parse(std::ifstream(path));
    const Json& version = json.at("format_version");
    if (!version.is_number_integer() || version < 1 || version > kSuiteVersion) {
      return make_error("has an unsupported format_version");
    }
    const std::vector<Case> known_cases = MakeNumericCases(version.get<int>());
    Manifest manifest = {json.at("seed").get<uint64_t>()};
    const std::vector<std::string> no_names;
    NC_ASSIGN_OR_RETURN(manifest.filter, CallFilter::Parse(json.value("calls", no_names),
                                                           json.value("rules", no_names)));
    for (const Json& entry : json.at("cases")) {
      const auto name = entry.at("name").get<std::string>();
      const auto test = std::ranges::find(known_cases, name, &Case::name);
      if (test == known_cases.end()) return make_error("lists the unknown case " + Quote(name));
      manifest.cases.push_back(*test);
    }
    return manifest;
  } catch (const Json::exception& exception) {
    return make_error("is not a manifest: " + Quote(exception.what()));
  }
}

CaseResult CheckCase(const Case& test, uint64_t seed, const CallFilter& filter,
                     const fs::path& directory) {
  const auto inputs = SafetensorsFile::Open(directory / GetFileName(test, "inputs"));
  const auto outputs = SafetensorsFile::Open(directory / GetFileName(test, "outputs"));
  const absl::Status open_status = (inputs.ok() ? outputs : inputs).status();
  int64_t checked_call_count = 0;
  DirectoryImplementation implementation([&](const RecordedCall& call) {
    ++checked_call_count;
    return open_status.ok() ? ReadOutputs(call, *inputs, *outputs) : open_status;
  });
  CaseResult result = RunCase(test, implementation, seed, filter);
  // A case whose calls are all excluded needs no files.
  if (checked_call_count > 0 && !open_status.ok()) {
    return {test.name, std::string(open_status.message())};
  }
  result.calls = checked_call_count;
  return result;
}

}  // namespace narrowcast::conformance
