#include "client/cpp/transport/transfer.h"

#include "narrowcast/status_macros.h"

namespace narrowcast::client {
namespace {

constexpr int64_t kCacheLineBytes = 64;

void WriteRegionSlice(const RegisteredRegion& entry, ByteView bytes, v1::Place* slice) {
  slice->set_region(entry.id);
  slice->set_offset(bytes.data() - entry.region->bytes().data());
  slice->set_length(std::ssize(bytes));
}

}  // namespace

ChunkBuffers::ChunkBuffers(Transfer& transfer, ExternalCordTracker& cords, TransferStats& stats)
    : transfer_(transfer), cords_(cords), stats_(stats) {
  if (transfer_.free_slots.empty()) return;
  slot_ = transfer_.free_slots.back();
  transfer_.free_slots.pop_back();
}

ChunkBuffers::~ChunkBuffers() {
  transfer_.has_pending_writes |= pending_;
  if (!slot_.empty() && !pending_) transfer_.free_slots.push_back(slot_);
}

absl::Cord ChunkBuffers::AddInput(ByteView plane, const StridedRange& range, v1::Place* slice) {
  if (ReferenceInPlace(plane, range, slice, /*is_output=*/false)) return {};
  const ByteSpan staged = AllocateInSlot(range.bytes(), slice);
  if (staged.empty()) return cords_.WrapAsCord(plane, range);
  GatherRange(plane.data(), range, staged.data());
  return {};
}

void ChunkBuffers::AddOutput(ByteSpan plane, const StridedRange& range, v1::Place* slice,
                             OutputMode mode) {
  const bool in_place = !mode.discard && mode.max_reduce_width == 0 &&
                        ReferenceInPlace(plane, range, slice, /*is_output=*/true);
  const ByteSpan staged = in_place ? ByteSpan() : AllocateInSlot(range.bytes(), slice);
  outputs_.push_back({plane, range, mode, staged, in_place});
}

int64_t ChunkBuffers::GetOutputBytes() const {
  int64_t bytes = 0;
  for (const Output& output : outputs_) bytes += output.range.bytes();
  return bytes;
}

absl::Status ChunkBuffers::CopyOutputs(std::initializer_list<absl::Cord> payloads) const {
  const absl::Cord* next_payload = payloads.begin();
  for (const auto& [plane, range, mode, staged, in_place] : outputs_) {
    absl::Cord payload = *next_payload++;
    if (in_place || mode.discard) continue;
    if (!staged.empty()) payload = absl::MakeCordFromExternal(AsStringView(staged), [] {});
    const int width = mode.max_reduce_width;
    NC_RETURN_IF_ERROR(width == 0 ? ScatterPayload(payload, plane, range)
                                  : ScatterMax(payload, plane, range, width));
  }
  return absl::OkStatus();
}

bool ChunkBuffers::ReferenceInPlace(ByteView plane, const StridedRange& range, v1::Place* slice,
                                    bool is_output) {
  if (range.bytes() == 0 || range.CoalesceRows().rows != 1) return false;
  const ByteView bytes = plane.subspan(range.offset, range.bytes());
  for (RegisteredRegion& buffer : transfer_.buffers) {
    if (!buffer.region->Contains(bytes)) continue;
    WriteRegionSlice(buffer, bytes, slice);
    buffer.has_output |= is_output;
    stats_.in_place_bytes += range.bytes();
    return true;
  }
  return false;
}

ByteSpan ChunkBuffers::AllocateInSlot(int64_t bytes, v1::Place* slice) {
  if (bytes == 0 || bytes > std::ssize(slot_) - used_bytes_) {
    stats_.message_bytes += bytes;
    return {};
  }
  const ByteSpan staged = slot_.subspan(used_bytes_, bytes);
  used_bytes_ += RoundUp(bytes, kCacheLineBytes);
  WriteRegionSlice(transfer_.staging, staged, slice);
  stats_.staged_bytes += bytes;
  return staged;
}

}  // namespace narrowcast::client
