// Converts one tile of a weight, which stays in cache from read to write.
#pragma once

#include <cstdint>

#include "checkpoint/convert/staging_directory.h"
#include "client/cpp/operations/tiling.h"
#include "narrowcast/conversion.h"
#include "narrowcast/weight_reader.h"

namespace narrowcast::checkpoint {

// The client and the reusable buffers of one thread.
struct TileWorker {
  Client client;
  WeightReader reader{client};
  ScratchBuffer output;
};

// The result is valid until the next use of `worker`.
absl::StatusOr<QuantizedBuffers> QuantizeTile(const WeightPlan& plan, const client::Tile& tile,
                                              QuantizeOptions options, TileWorker& worker);

// `maxima` holds the scales that span tiles, or is null if there are none.
absl::Status WriteQuantized(const WeightPlan& plan, const client::Tile& tile, const Bytes* maxima,
                            PartialFile& file, TileWorker& worker);

// Validates and copies `plan.existing_planes`.
absl::Status WriteExistingPlanes(const WeightPlan& plan, const client::Tile& tile,
                                 PartialFile& file, TileWorker& worker);

// Dequantizes or merges. A tile of merged experts is within one of them. A dense expert is checked
// as WriteCopy checks a tensor.
absl::StatusOr<int64_t> WriteDense(const WeightPlan& plan, const client::Tile& tile,
                                   PartialFile& file, TileWorker& worker);

// Copies a dense tensor, which is tiled as one row of bytes. Returns the count of its infinite
// elements, and fails if one is NaN.
absl::StatusOr<int64_t> WriteCopy(const WeightPlan& plan, const client::Tile& tile,
                                  PartialFile& file, TileWorker& worker);

}  // namespace narrowcast::checkpoint
