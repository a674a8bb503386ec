#include "client/cpp/operations/bank_state.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "client/cpp/transport/upload.h"
#include "narrowcast/names.h"
#include "narrowcast/platform/parallel_for.h"
#include "narrowcast/status_macros.h"
#include "narrowcast/wire/bank_id.h"
#include "narrowcast/wire/messages.h"

namespace narrowcast::client {
namespace {

constexpr int64_t kWindowBytes = 1 << 20;  // gRPC sends about this much of a stream per round trip.
// On a faster link, an upload uses one stream.
constexpr absl::Duration kMinParallelRoundTripTime = absl::Milliseconds(2);

// Returns the global scales, the scales and the codes, or the values of a bias as the codes.
std::array<ByteView, 3> GetPlaneViews(const BankState::Description& description,
                                      const Planes& planes) {
  const auto* layout = std::get_if<Layout>(&description);
  if (!layout) return {{{}, {}, ByteView(planes.codes, std::get<TensorSpec>(description).bytes())}};
  return {ByteView(planes.global_scales, layout->global_scale_bytes()),
          ByteView(planes.scales, layout->scale_bytes()),
          ByteView(planes.codes, layout->code_bytes())};
}

int64_t GetTotalBytes(const std::array<ByteView, 3>& planes) {
  return std::ssize(planes[0]) + std::ssize(planes[1]) + std::ssize(planes[2]);
}

}  // namespace

absl::Status UploadUnlessResident(Connection& connection, const CallContext& context,
                                  std::timed_mutex& mutex, const Message& get_request,
                                  Message& get_response,
                                  absl::FunctionRef<absl::Status(absl::Duration)> upload) {
  const std::unique_lock lock(mutex, absl::ToChronoTime(context.deadline));
  if (!lock) return absl::DeadlineExceededError("the deadline passed during an upload");
  const absl::Time start_time = absl::Now();
  const absl::Status status = connection.pipeline.CallMethod(context, get_request, get_response);
  return absl::IsNotFound(status) ? upload(absl::Now() - start_time) : status;
}

BankState::BankState(const v1::Bank& bank, Description description, std::string_view affinity)
    : description_(std::move(description)),
      id_(bank.id()),
      name_(bank.name()),
      affinity_(affinity) {}

BankState::BankState(Layout layout, const Planes& planes)
    : description_(std::move(layout)),
      planes_(planes),
      id_(wire::ComputeBankId(this->layout(), planes)) {}

BankState::BankState(Layout layout, Quantized weights, std::string_view affinity)
    : description_(std::move(layout)),
      owned_planes_(std::move(weights)),
      planes_({owned_planes_.data.data(), owned_planes_.scales.data(),
               owned_planes_.global_scale.data()}),
      id_(wire::ComputeBankId(this->layout(), *planes_)),
      affinity_(affinity) {}

BankState::BankState(TensorSpec bias, Bytes values, std::string_view affinity)
    : description_(std::move(bias)),
      owned_planes_{.data = std::move(values)},
      planes_(Planes{owned_planes_.data.data()}),
      id_(wire::ComputeBankId(bias_spec(), planes_->codes)),
      affinity_(affinity) {}

void BankState::WriteReference(v1::BankReference* reference) const {
  if (name_.empty()) return reference->set_id(id_);
  reference->set_name(name_);
  reference->set_expected_bank_id(id_);
}

absl::Status BankState::EnsureResident(Connection& connection, const CallContext& context) {
  v1::GetBankRequest request;
  request.set_id(id_);
  v1::GetBankResponse response;
  return UploadUnlessResident(
      connection, context, upload_mutex_, request, response,
      [&](absl::Duration round_trip) { return UploadPlanes(connection, context, round_trip); });
}

absl::Status BankState::UploadPlanes(Connection& connection, const CallContext& context,
                                     absl::Duration round_trip_time) const {
  const int64_t share_count =
      std::min({connection.info.max_upload_streams, connection.info.max_streams / 2,
                GetTotalBytes(GetPlaneViews(description_, *planes_)) / kWindowBytes});
  if (share_count > 1 && round_trip_time >= kMinParallelRoundTripTime) {
    const std::string upload_id = MakeRandomKey();
    std::stop_source failure;
    std::atomic<bool> is_resident = false;
    const auto upload_share = [&](size_t index, size_t /*thread_index*/) {
      v1::UploadShare share;
      share.set_upload_id(upload_id);
      share.set_index(static_cast<int32_t>(index));
      share.set_count(static_cast<int32_t>(share_count));
      v1::LoadBankResponse response;
      if (!UploadShare(connection, context, &share, response, failure.get_token()).ok()) {
        failure.request_stop();
      } else if (response.has_bank()) {
        is_resident = true;
      }
    };
    ParallelFor(share_count, upload_share, share_count);
    if (is_resident) return absl::OkStatus();
  }
  v1::LoadBankResponse response;
  return UploadShare(connection, context, nullptr, response, {});
}

absl::Status BankState::UploadShare(Connection& connection, const CallContext& context,
                                    const v1::UploadShare* share, v1::LoadBankResponse& response,
                                    const std::stop_token& stop) const {
  std::array planes = GetPlaneViews(description_, *planes_);
  for (ByteView& plane : planes) {
    if (!share) break;
    const size_t begin = plane.size() * share->index() / share->count();
    plane = plane.subspan(begin, plane.size() * (share->index() + 1) / share->count() - begin);
  }
  // Each message costs one extra round trip, so a share uses the largest chunks.
  const int64_t chunk_bytes = share && connection.options.piece_bytes == 0
                                  ? connection.info.max_message_bytes / 4
                                  : connection.chunk_bytes;
  // Chunks are consecutive ranges of the concatenation of the three planes.
  const auto build_request = [&](int64_t index, ExternalCordTracker& cords, Message& message) {
    auto& request = static_cast<v1::LoadBankRequest&>(message);
    v1::QuantizedTensor* weights = request.mutable_weights();
    if (index == 0) {
      request.set_id(id_);
      if (share) *request.mutable_share() = *share;
      if (std::holds_alternative<Layout>(description_)) {
        wire::WriteLayout(layout(), weights);
      } else {
        weights->set_format(ToString(bias_spec().dtype()));
        weights->mutable_shape()->Assign(bias_spec().shape().begin(), bias_spec().shape().end());
      }
    }
    int64_t offset = index * chunk_bytes;
    const auto slice_plane = [&](ByteView plane) {
      const int64_t begin = std::clamp<int64_t>(offset, 0, std::ssize(plane));
      const int64_t end = std::clamp<int64_t>(offset + chunk_bytes, 0, std::ssize(plane));
      offset -= std::ssize(plane);
      return cords.WrapAsCord(plane.subspan(begin, end - begin));
    };
    weights->set_global_scale(slice_plane(planes[0]));
    weights->set_scales(slice_plane(planes[1]));
    weights->set_data(slice_plane(planes[2]));
  };
  const Upload upload{v1::LoadBankRequest::default_instance(),
                      std::max<int64_t>(CeilDiv(GetTotalBytes(planes), chunk_bytes), 1),
                      build_request};
  return share ? upload.SendOnce(connection.channel, context, response, stop)
               : upload.Send(connection.channel, context, response);
}

CallContext BindBanks(Connection& connection, std::span<BankState* const> banks,
                      absl::Time deadline) {
  // A bank that only its own replica can have is preferred, and then one that has an affinity.
  const BankState* routed_bank = *std::ranges::min_element(banks, {}, [](const BankState* bank) {
    return std::pair(bank->planes() || !bank->name().empty(), bank->affinity().empty());
  });
  CallContext context{deadline, routed_bank->routing_key()};
  if (std::ranges::any_of(banks, [](const BankState* bank) { return !!bank->planes(); })) {
    context.reload = [&connection, banks](const CallContext& upload_context) -> absl::Status {
      for (BankState* bank : banks) {
        if (bank->planes()) NC_RETURN_IF_ERROR(bank->EnsureResident(connection, upload_context));
      }
      return absl::OkStatus();
    };
  }
  return context;
}

}  // namespace narrowcast::client
