// Parses and serializes JSON as Python's json module does.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace narrowcast::checkpoint {

using Json = nlohmann::json;

// Accepts UTF-8 or UTF-16, with or without a byte order mark, and Python's NaN and Infinity. Fails
// with INVALID_ARGUMENT, and the caller adds the file name.
absl::StatusOr<Json> ParseJsonObject(std::string_view bytes);

// Returns indented ASCII with sorted keys.
std::string FormatJson(const Json& json);

}  // namespace narrowcast::checkpoint
