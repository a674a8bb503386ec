// The groups of numeric cases. Each group has its own source file.
#pragma once

#include <string_view>
#include <vector>

#include "narrowcast/conformance/case_context.h"
#include "narrowcast/conformance/suite.h"

namespace narrowcast::conformance {

using Cases = std::vector<Case>;

// Adds the case "group/FORMAT/name" for each format that satisfies `is_supported`, if it is set.
void AddForFormats(Cases& cases, std::string_view group, std::string_view name,
                   void (*run)(CaseContext&, const Format&),
                   bool (*is_supported)(const Format&) = nullptr);

inline bool HasConfigurableBlock(const Format& format) { return !format.fixed_block; }

// Returns settings that use the scales and global scales of `scales` as inputs.
inline QuantizeSettings MakeInputScaleSettings(const Quantized& scales) {
  return {.block = scales.layout.grid().block,
          .has_input_scales = true,
          .has_input_global_scales = scales.layout.format().has_global_scale()};
}

void AddKnownAnswerCases(Cases& cases);
void AddQuantizeCases(Cases& cases);
void AddDequantizeCases(Cases& cases);
void AddShapeCases(Cases& cases);
void AddWeightValidationCases(Cases& cases);
void AddCastCases(Cases& cases, int version);
void AddLinearCases(Cases& cases);
void AddMlpCases(Cases& cases);

}  // namespace narrowcast::conformance
