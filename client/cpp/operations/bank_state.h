// The client-side state of a bank.
#pragma once

#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <variant>

#include "client/cpp/transport/connection.h"

namespace narrowcast::client {

// Calls `upload` with the round-trip time if `get_request` fails with NOT_FOUND. Concurrent callers
// with the same `mutex` cause only one upload.
absl::Status UploadUnlessResident(Connection& connection, const CallContext& context,
                                  std::timed_mutex& mutex, const Message& get_request,
                                  Message& get_response,
                                  absl::FunctionRef<absl::Status(absl::Duration)> upload);

// Weights or a bias. Thread-safe.
class BankState {
 public:
  using Description = std::variant<Layout, TensorSpec>;

  // The result has no planes to upload.
  BankState(const v1::Bank& bank, Description description, std::string_view affinity);
  BankState(Layout layout, const Planes& planes);  // `planes` must outlive it.
  BankState(Layout layout, Quantized weights, std::string_view affinity);
  BankState(TensorSpec bias, Bytes values, std::string_view affinity);

  const std::string& id() const { return id_; }
  const std::string& name() const { return name_; }
  const Layout& layout() const { return std::get<Layout>(description_); }
  const TensorSpec& bias_spec() const { return std::get<TensorSpec>(description_); }
  const std::optional<Planes>& planes() const { return planes_; }
  const std::string& affinity() const { return affinity_; }
  const std::string& routing_key() const { return routing_key_; }

  void WriteReference(v1::BankReference* reference) const;

  // Uploads the planes unless the replica of `context` has the bank.
  absl::Status EnsureResident(Connection& connection, const CallContext& context);

 private:
  absl::Status UploadPlanes(Connection& connection, const CallContext& context,
                            absl::Duration round_trip_time) const;
  // Uploads all planes with retries if `share` is null, and otherwise one share without retries.
  absl::Status UploadShare(Connection& connection, const CallContext& context,
                           const v1::UploadShare* share, v1::LoadBankResponse& response,
                           const std::stop_token& stop) const;

  const Description description_;
  const Quantized owned_planes_;
  const std::optional<Planes> planes_;
  const std::string id_;
  const std::string name_;  // If not empty, requests use it, and the server checks the id.
  const std::string affinity_;
  const std::string routing_key_ =
      MakeRoutingKey(!affinity_.empty() ? affinity_ : (name_.empty() ? id_ : name_));
  std::timed_mutex upload_mutex_;
};

// Returns a context that routes a call to one replica, and reloads any of `banks` onto that
// replica. `banks` must not be empty, and must outlive the context.
CallContext BindBanks(Connection& connection, std::span<BankState* const> banks,
                      absl::Time deadline);

}  // namespace narrowcast::client
