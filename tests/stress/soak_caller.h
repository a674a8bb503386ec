// The client workload of the soak test.
#pragma once

#include <cstdint>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "client/cpp/transport/channel.h"
#include "narrowcast/client.h"

namespace narrowcast::soak {

// An input matrix, and the results that an idle server computes from it.
struct Sample {
  Tensor values;
  Quantized weights;
  Tensor dequantized;
  Tensor bf16_values;
  Tensor linear_output;  // The linear output for `values` and `weights`.
  Quantized down;        // With `weights` as up, it forms a feed-forward block.
  Tensor mlp_output;
  Tensor hessian;
  Quantized calibrated;  // `values` in nvfp4, with `hessian`.
};

std::vector<Sample> MakeSamples(const Client& client, int count);

// One connection through the SDK, and one raw channel.
struct ClientConnections {
  Client client;
  client::Channel channel;
  // Each has one entry for each sample.
  std::vector<RemoteBank> banks;
  std::vector<RemoteBank> down_banks;
  std::vector<RemoteHessian> hessians;
};

// The number of calls by kind and status. The key of an unexpected result starts with
// kFailurePrefix.
using ResultCounts = std::map<std::string, int64_t>;
inline constexpr std::string_view kFailurePrefix = "UNEXPECTED ";

// Runs one call of a random kind, and counts its result in `counts`.
void RunRandomCall(const ClientConnections& connections, const std::vector<Sample>& samples,
                   std::mt19937& random, ResultCounts& counts);

}  // namespace narrowcast::soak
