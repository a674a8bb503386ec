// Loading, finding, listing and dropping banks.
#include <utility>

#include "client/cpp/operations/arguments.h"
#include "client/cpp/operations/bank_state.h"
#include "narrowcast/names.h"
#include "narrowcast/wire/messages.h"

namespace narrowcast {
namespace client {
namespace {

// `name` may be an id.
absl::StatusOr<v1::Bank> FindBank(Connection& connection, std::string_view name,
                                  const Timeout& timeout, std::string_view affinity) {
  const bool is_id = name.size() == 64 && name.find_first_not_of("0123456789abcdef") == name.npos;
  v1::GetBankRequest request;
  is_id ? request.set_id(name) : request.set_name(name);
  const std::string routing_key = MakeRoutingKey(affinity.empty() ? name : affinity);
  const CallContext context{connection.ComputeDeadline(timeout), routing_key};
  v1::GetBankResponse response;
  NC_RETURN_IF_ERROR(connection.pipeline.CallMethod(context, request, response));
  return response.bank();
}

absl::StatusOr<std::vector<BankInfo>> ListAllPages(Connection& connection, const Timeout& timeout,
                                                   bool named) {
  const CallContext context{connection.ComputeDeadline(timeout)};
  std::vector<BankInfo> banks;
  v1::ListBanksRequest request;
  request.set_named(named);
  do {
    v1::ListBanksResponse page;
    NC_RETURN_IF_ERROR(connection.pipeline.CallMethod(context, request, page));
    for (const v1::Bank& bank : page.banks()) {
      NC_ASSIGN_OR_RETURN(Layout layout, wire::ReadLayout(bank));
      banks.push_back({bank.id(), std::move(layout), bank.resident_bytes(), bank.name()});
    }
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return banks;
}

}  // namespace

}  // namespace client

const std::string& RemoteBank::id() const { return state_->id(); }
const std::string& RemoteBank::name() const { return state_->name(); }
const Layout& RemoteBank::layout() const { return state_->layout(); }

const std::string& RemoteBias::id() const { return state_->id(); }
const std::string& RemoteBias::name() const { return state_->name(); }
const TensorSpec& RemoteBias::spec() const { return state_->bias_spec(); }

absl::StatusOr<RemoteBank> Client::Load(Quantized weights, Timeout timeout,
                                        std::string_view affinity) const {
  const absl::Time deadline = connection_->ComputeDeadline(timeout);
  NC_ASSIGN_OR_RETURN(Layout layout, client::MakeLayout(weights));
  NC_RETURN_IF_ERROR(layout.CheckBank());
  auto state = std::make_shared<client::BankState>(std::move(layout), std::move(weights), affinity);
  NC_RETURN_IF_ERROR(state->EnsureResident(*connection_, {deadline, state->routing_key()}));
  return RemoteBank(std::move(state));
}

absl::StatusOr<RemoteBias> Client::LoadBias(Tensor bias, Timeout timeout,
                                            std::string_view affinity) const {
  const absl::Time deadline = connection_->ComputeDeadline(timeout);
  NC_ASSIGN_OR_RETURN(TensorSpec spec, client::MakeSpec(bias, "bias"));
  auto state = std::make_shared<client::BankState>(std::move(spec), std::move(bias.data), affinity);
  NC_RETURN_IF_ERROR(state->EnsureResident(*connection_, {deadline, state->routing_key()}));
  return RemoteBias(std::move(state));
}

absl::StatusOr<RemoteBank> Client::GetBank(std::string_view name, Timeout timeout,
                                           std::string_view affinity) const {
  NC_ASSIGN_OR_RETURN(const v1::Bank bank, client::FindBank(*connection_, name, timeout, affinity));
  if (bank.block().cols() == 0) {
    return absl::InvalidArgumentError(absl::StrFormat("%s is a bias; call GetBias", Quote(name)));
  }
  NC_ASSIGN_OR_RETURN(Layout layout, wire::ReadLayout(bank));
  return RemoteBank(std::make_shared<client::BankState>(bank, std::move(layout), affinity));
}

absl::StatusOr<RemoteBias> Client::GetBias(std::string_view name, Timeout timeout,
                                           std::string_view affinity) const {
  NC_ASSIGN_OR_RETURN(const v1::Bank bank, client::FindBank(*connection_, name, timeout, affinity));
  if (bank.block().cols() != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has the format %s; call GetBank", Quote(name), bank.format()));
  }
  NC_ASSIGN_OR_RETURN(const Dtype dtype, ParseDtype(bank.format()));
  NC_ASSIGN_OR_RETURN(TensorSpec spec, TensorSpec::Create(dtype, bank.shape(), "bias"));
  return RemoteBias(std::make_shared<client::BankState>(bank, std::move(spec), affinity));
}

absl::StatusOr<std::vector<BankInfo>> Client::ListBanks(Timeout timeout) const {
  return client::ListAllPages(*connection_, timeout,
                              /*named=*/false);
}

absl::StatusOr<std::vector<BankInfo>> Client::ListNamedBanks(Timeout timeout) const {
  return client::ListAllPages(*connection_, timeout,
                              /*named=*/true);
}

absl::Status Client::DropBank(std::string_view id, Timeout timeout,
                              std::string_view affinity) const {
  v1::DropBankRequest request;
  request.set_id(id);
  const std::string routing_key = client::MakeRoutingKey(affinity.empty() ? id : affinity);
  const client::CallContext context{connection_->ComputeDeadline(timeout), routing_key};
  v1::DropBankResponse response;
  return connection_->pipeline.CallMethod(context, request, response);
}

}  // namespace narrowcast
