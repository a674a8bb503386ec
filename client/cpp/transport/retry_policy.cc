#include "client/cpp/transport/retry_policy.h"

#include <algorithm>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "narrowcast/element_error.h"

namespace narrowcast::client {
namespace {

// Other clients' uploads can evict a bank again immediately after it is reloaded.
constexpr int kMaxReloads = 8;
constexpr absl::Duration kMaxBackoff = absl::Milliseconds(200);

}  // namespace

bool IsServerUnavailable(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsCancelled(status);
}

bool RequiresFallback(const absl::Status& error, bool in_place) {
  // An in-place call is a single chunk, which may exceed the memory of a GPU.
  return absl::IsFailedPrecondition(error) || IsServerUnavailable(error) ||
         (absl::IsResourceExhausted(error) && in_place);
}

RetryPolicy::Action RetryPolicy::SelectAction(const absl::Status& error, absl::Time now) {
  if (IsServerUnavailable(error)) {
    // The server may still be using the region slices of a request that has no response.
    if (uses_shared_memory_) return Action::kFail;
    unavailable_since_ = std::min(unavailable_since_, now);
    return now - unavailable_since_ < channel_.connect_timeout() ? Action::kBackoff : Action::kFail;
  }
  unavailable_since_ = absl::InfiniteFuture();
  if (IsBusy(error)) return Action::kBackoff;
  if (absl::IsNotFound(error) && context_.reload && reload_count_++ < kMaxReloads) {
    return reload_count_ == 1 ? Action::kReload : Action::kBackoffAndReload;
  }
  return Action::kFail;
}

absl::Duration RetryPolicy::AdvanceBackoff() {
  return std::exchange(backoff_, std::min(2 * backoff_, kMaxBackoff));
}

absl::Status RetryPolicy::PrepareRetry(const absl::Status& error) {
  const Action action = SelectAction(error, absl::Now());
  const bool needs_diagnosis = IsServerUnavailable(error) && !uses_shared_memory_;
  absl::Status last_error = needs_diagnosis ? channel_.MakeUnavailableError(error) : error;
  if (action == Action::kFail) return last_error;
  if (action != Action::kReload) {
    const double jitter = absl::Uniform(absl::InsecureBitGen(), 0.5, 1.0);
    absl::SleepFor(std::min(AdvanceBackoff() * jitter, context_.deadline - absl::Now()));
    if (absl::Now() >= context_.deadline) {
      return absl::DeadlineExceededError(
          absl::StrCat("the deadline passed while retrying after: ", last_error.message()));
    }
  }
  if (action == Action::kBackoff) return absl::OkStatus();
  return context_.reload({context_.deadline, context_.routing_key});
}

}  // namespace narrowcast::client
