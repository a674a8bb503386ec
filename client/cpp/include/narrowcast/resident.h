// Handles to objects that are resident on a server. Copies of a handle are cheap and share their
// state. Destroying a handle does not drop its object from the server.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "narrowcast/layout.h"
#include "narrowcast/tensor.h"

namespace narrowcast {
namespace client {
class BankState;
class HessianState;
}  // namespace client

// Quantized weights, from Client::Load or Client::GetBank.
class RemoteBank {
 public:
  explicit RemoteBank(std::shared_ptr<client::BankState> state) : state_(std::move(state)) {}

  const std::string& id() const;
  const std::string& name() const;  // Empty unless GetBank was called with a name.
  const Layout& layout() const;
  client::BankState& state() const { return *state_; }  // Internal to the SDK.

 private:
  std::shared_ptr<client::BankState> state_;
};

// A dense bias for Mlp, from Client::LoadBias or Client::GetBias.
class RemoteBias {
 public:
  explicit RemoteBias(std::shared_ptr<client::BankState> state) : state_(std::move(state)) {}

  const std::string& id() const;
  const std::string& name() const;  // Empty unless GetBias was called with a name.
  const TensorSpec& spec() const;
  client::BankState& state() const { return *state_; }  // Internal to the SDK.

 private:
  std::shared_ptr<client::BankState> state_;
};

// A factored Hessian, from Client::LoadHessian.
class RemoteHessian {
 public:
  explicit RemoteHessian(std::shared_ptr<client::HessianState> state) : state_(std::move(state)) {}

  const std::string& id() const;
  int64_t cols() const;
  // Empty, or the substitute for a singular matrix: "damping" if most columns are weighted by the
  // damping alone, "diagonal" if only the diagonal is used, "unweighted" if the diagonal is zero.
  const std::string& fallback() const;
  client::HessianState& state() const { return *state_; }  // Internal to the SDK.

 private:
  std::shared_ptr<client::HessianState> state_;
};

}  // namespace narrowcast
