// The client-side state of a Hessian.
#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "client/cpp/transport/connection.h"
#include "narrowcast/calibrated_plan.h"

namespace narrowcast::client {

// Thread-safe once Load has returned.
class HessianState {
 public:
  HessianState(const HessianPlan& plan, std::string_view format, Bytes matrix)
      : plan_(plan), format_(format), matrix_(std::move(matrix)) {}

  absl::Status Load(Connection& connection, absl::Time deadline);

  const HessianPlan& plan() const { return plan_; }
  const v1::Hessian& description() const { return description_; }

  // Returns a context that routes a call to the Hessian's replica, and reloads the Hessian.
  CallContext MakeCallContext(Connection& connection, absl::Time deadline);

 private:
  absl::Status UploadMatrix(Connection& connection, const CallContext& context,
                            v1::LoadHessianResponse& response) const;

  const HessianPlan plan_;
  const std::string format_;
  const Bytes matrix_;
  // The server computes the id during the upload, so a random key selects the replica.
  const std::string routing_key_ = MakeRandomKey();
  v1::Hessian description_;
  std::timed_mutex upload_mutex_;
};

}  // namespace narrowcast::client
