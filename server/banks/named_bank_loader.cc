#include "server/banks/named_bank_loader.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::server {
namespace {

constexpr size_t kMaxParts = 16;

absl::Status MakeConcatenationError(const std::string& name, const std::string& first_name,
                                    const char* requirement) {
  return absl::InvalidArgumentError(
      absl::StrFormat("cannot concatenate %s with %s: that needs %s; use them separately",
                      Quote(name), Quote(first_name), requirement));
}

absl::Status MakeUnknownNameError(std::string_view name, const char* remedy) {
  return absl::NotFoundError(
      absl::StrFormat("this server has no tensor named %s; %s", Quote(name), remedy));
}

absl::Status MakeLoadError(const std::string& name, const absl::Status& cause) {
  if (absl::IsResourceExhausted(cause) || absl::IsUnavailable(cause)) return cause;
  return absl::DataLossError(absl::StrFormat("cannot load %s from the server's --weights: %s",
                                             Quote(name), cause.message()));
}

}  // namespace

absl::StatusOr<NamedBankLoader::ResolvedName> NamedBankLoader::ResolveName(
    const std::string& name) const {
  if (!source_) return MakeUnknownNameError(name, "start it with --weights");
  if (const auto entry = source_->layouts().find(name); entry != source_->layouts().end()) {
    return ResolvedName{BankSpec(entry->second), {{name, 0}}};
  }
  if (const auto entry = source_->biases().find(name); entry != source_->biases().end()) {
    return ResolvedName{BankSpec(entry->second), {{name, 0}}};
  }
  return ResolveList(name);
}

absl::StatusOr<NamedBankLoader::ResolvedName> NamedBankLoader::ResolveList(
    const std::string& name) const {
  std::vector<Part> parts;
  const Layout* first_layout = nullptr;
  int64_t row_count = 0;
  for (const std::string_view part_name : absl::StrSplit(name, ',')) {
    const auto entry = source_->layouts().find(part_name);
    if (entry == source_->layouts().end()) {
      return MakeUnknownNameError(part_name, "call ListBanks with `named` to list the names");
    }
    if (parts.size() == kMaxParts) {
      return absl::InvalidArgumentError(
          absl::StrFormat("name may list at most %d matrices, got more", kMaxParts));
    }
    const Layout& layout = entry->second;
    const Grid& grid = layout.grid();
    if (!first_layout) first_layout = &layout;
    row_count = RoundUp(row_count, grid.block.rows);
    parts.push_back({entry->first, row_count});
    row_count += grid.rows;
    if (layout.shape().size() != 2 || &layout.format() != &first_layout->format() ||
        grid.cols != first_layout->grid().cols || grid.block != first_layout->grid().block ||
        grid.block.rows > grid.rows) {
      return MakeConcatenationError(
          entry->first, parts.front().name,
          "matrices of one format, width and block, each with at least block.rows rows");
    }
  }
  NC_ASSIGN_OR_RETURN(Layout layout, Layout::Create(first_layout->format().name,
                                                    {row_count, first_layout->grid().cols},
                                                    first_layout->grid().block));
  return ResolvedName{BankSpec(std::move(layout)), std::move(parts)};
}

absl::StatusOr<BankSpec> NamedBankLoader::GetSpec(const std::string& name) const {
  NC_ASSIGN_OR_RETURN(ResolvedName resolved, ResolveName(name));
  return std::move(resolved.spec);
}

std::string NamedBankLoader::GetKnownId(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const auto entry = ids_by_name_.find(name);
  return entry == ids_by_name_.end() ? "" : entry->second;
}

BankStore::Handle NamedBankLoader::Find(const std::string& name) {
  return banks_.FindOrNull(GetKnownId(name));
}

absl::StatusOr<BankStore::Handle> NamedBankLoader::Load(const std::string& name) {
  {
    std::unique_lock lock(mutex_);
    load_finished_.wait(lock, [&] { return !loading_names_.contains(name); });
    loading_names_.insert(name);
  }
  const absl::Cleanup finish_load = [&] {
    const std::lock_guard lock(mutex_);
    loading_names_.erase(name);
    load_finished_.notify_all();
  };
  if (BankStore::Handle resident = Find(name)) return resident;
  return LoadFromSource(name);
}

absl::Status NamedBankLoader::ReadParts(const ResolvedName& resolved,
                                        const MutablePlanes& planes) const {
  if (resolved.parts.size() == 1) {
    const std::string& name = resolved.parts.front().name;
    const absl::Status status = source_->Read(name, planes);
    return status.ok() ? status : MakeLoadError(name, status);
  }
  const Layout& layout = *resolved.spec.weights();
  const Format& format = layout.format();
  const Grid& grid = layout.grid();
  std::vector<uint8_t> global_scales(layout.global_scale_bytes());
  for (const Part& part : resolved.parts) {
    const absl::Status status = source_->Read(
        part.name,
        {planes.codes + part.first_row * grid.cols / format.codes_per_byte(),
         planes.scales + grid.scale_index(0, part.first_row, 0) * GetDtypeInfo(format.scale).bytes,
         global_scales.data()});
    if (!status.ok()) return MakeLoadError(part.name, status);
    if (part.first_row == 0) std::ranges::copy(global_scales, planes.global_scales);
    if (!std::equal(global_scales.begin(), global_scales.end(), planes.global_scales)) {
      return MakeConcatenationError(part.name, resolved.parts.front().name, "equal global scales");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<BankStore::Handle> NamedBankLoader::LoadFromSource(const std::string& name) {
  NC_ASSIGN_OR_RETURN(const ResolvedName resolved, ResolveName(name));
  const BankSpec& spec = resolved.spec;
  const PlaneSizes sizes = spec.plane_sizes();
  NC_RETURN_IF_ERROR(banks_.CheckFits(spec.GetResidentBytes(backend_)));
  MemoryBudget::Reservation reservation(budget_);
  NC_RETURN_IF_ERROR(reservation.Resize(sizes.total()));
  std::vector<uint8_t> buffer(sizes.total());  // Zero-filled for the padding rows.
  const MutablePlanes planes = sizes.SplitBuffer(buffer.data());
  NC_RETURN_IF_ERROR(ReadParts(resolved, planes));

  const std::string id = spec.ComputeId(planes);
  absl::StatusOr<BankStore::Handle> resident = spec.AddToStore(id, planes, backend_, banks_);
  if (!resident.ok()) return MakeLoadError(name, resident.status());
  CacheBankId(name, id);
  return resident;
}

void NamedBankLoader::CacheBankId(const std::string& name, const std::string& id) {
  const std::lock_guard lock(mutex_);
  // Clients can create unboundedly many list names. Erasing one only causes another read.
  if (ids_by_name_.size() > 2 * source_->layouts().size() + source_->biases().size() + 1024) {
    std::erase_if(ids_by_name_, [&](const auto& entry) {
      return !source_->layouts().contains(entry.first) && !source_->biases().contains(entry.first);
    });
  }
  ids_by_name_[name] = id;
}

}  // namespace narrowcast::server
