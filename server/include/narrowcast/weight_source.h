// Tensors that a server loads by name.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "narrowcast/layout.h"

namespace narrowcast {

struct CheckpointState {
  std::string prefix;  // The start of each of its names.
  int64_t tensor_count = 0;
  absl::Status status;  // An error if a file has changed since it was opened.
};

// Implementations must be thread-safe. Each name must be valid UTF-8.
class WeightSource {
 public:
  using Layouts = std::map<std::string, Layout, std::less<>>;
  using Biases = std::map<std::string, TensorSpec, std::less<>>;

  virtual ~WeightSource() = default;

  // Returns the quantized tensors by name, which never change. Each has passed CheckBank.
  virtual const Layouts& layouts() const = 0;

  // Returns the non-empty dense tensors of rank 1 or 2, whose names are not in layouts().
  virtual const Biases& biases() const {
    static const Biases no_biases;
    return no_biases;
  }

  // Reads the tensor `name` into `planes`, with the same bytes on every success. A bias is read
  // into `planes.codes`. It may block.
  virtual absl::Status Read(const std::string& name, const MutablePlanes& planes) const = 0;

  // Returns whether `name` is also a slice of another tensor, so that preloading skips it.
  virtual bool IsSliceOfStack(const std::string& /*name*/) const { return false; }

  // Compares the files with their state when they were opened. It may block.
  virtual std::vector<CheckpointState> CheckFiles() const { return {}; }
};

}  // namespace narrowcast
