#include <algorithm>
#include <vector>

#include "kernels/cpu/operations.h"
#include "kernels/cpu/panel_bank.h"
#include "kernels/cpu/scratch_buffer.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::cpu {
namespace {

// The rows that are packed together form a wave. Every panel reads it, so it should fit in cache.
constexpr int64_t kWaveBytes = 4608 << 10;
// Enough rows to amortize the decoding of the weights.
constexpr int64_t kSmallBatchRows = 48;
constexpr int64_t kSegmentSumBytes = 4 << 20;

// Collects rows into waves. A wave has one parallel loop that packs and one that multiplies.
class WaveScheduler {
 public:
  explicit WaveScheduler(ThreadPool& pool) : pool_(pool) {}

  // `rows` must outlive the last Flush.
  absl::Status AddRows(const PanelBank& bank, const RowKernels& kernels,
                       absl::Span<const LinearRow> rows) {
    if (bank.segment_count() == 1) return AddBatches(bank, kernels, rows, 0);
    const int64_t sum_bytes = bank.segment_count() * bank.grid().rows * int64_t{sizeof(float)};
    const int64_t max_rows = std::max<int64_t>(kSegmentSumBytes / sum_bytes, 1);
    for (int64_t first = 0; first < std::ssize(rows); first += max_rows) {
      NC_RETURN_IF_ERROR(MultiplySegments(bank, kernels, rows.subspan(first, max_rows), sum_bytes));
    }
    return absl::OkStatus();
  }

  absl::Status Flush() {
    if (batches_.empty()) return absl::OkStatus();
    NC_ASSIGN_OR_RETURN(uint8_t* const packed, scratch_.Reserve(wave_.bytes));
    pool_.ParallelFor(wave_.row_count, wave_.pack_work, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) PackRow(row, packed);
    });
    pool_.ParallelFor(wave_.task_count, wave_.multiply_work, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end;) task = RunTasks(task, end, packed);
    });
    batches_.clear();
    wave_ = {};
    return absl::OkStatus();
  }

 private:
  // Rows that are multiplied by one matrix in one kernel call.
  struct Batch {
    const PanelBank* bank;
    const RowKernels* kernels;
    absl::Span<const LinearRow> rows;
    int64_t segment;
    int64_t panels_per_task;
    // The batch's position in its wave.
    int64_t packed_offset;
    int64_t first_row;
    int64_t first_task;
  };

  struct WaveTotals {
    int64_t bytes = 0;
    int64_t row_count = 0;
    int64_t task_count = 0;
    int64_t pack_work = 0;
    int64_t multiply_work = 0;
  };

  // Multiplies each segment into scratch memory, which has `sum_bytes` per row, and adds the sums.
  absl::Status MultiplySegments(const PanelBank& bank, const RowKernels& kernels,
                                absl::Span<const LinearRow> rows, int64_t sum_bytes) {
    const int64_t count = std::ssize(rows);
    const int64_t segment_count = bank.segment_count();
    NC_ASSIGN_OR_RETURN(uint8_t* const sums, segment_sums_.Reserve(count * sum_bytes));
    std::vector<LinearRow> segment_rows(segment_count * count);
    for (int64_t segment = 0; segment < segment_count; ++segment) {
      const auto slice = absl::MakeSpan(segment_rows).subspan(segment * count, count);
      for (int64_t i = 0; i < count; ++i) {
        LinearRow& row = slice[i] = rows[i];
        row.activations += bank.GetFirstColumn(segment) * GetDtypeInfo(row.input_dtype).bytes;
        row.bias = nullptr;
        row.output = sums + i * sum_bytes + segment * (sum_bytes / segment_count);
        row.output_dtype = Dtype::kF32;
      }
      NC_RETURN_IF_ERROR(AddBatches(bank, kernels, slice, segment));
    }
    NC_RETURN_IF_ERROR(Flush());
    pool_.ParallelFor(count, count * sum_bytes / 4, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        bank.kernels().sum_segments(rows[i], reinterpret_cast<float*>(sums + i * sum_bytes),
                                    segment_count, bank.grid().rows);
      }
    });
    return absl::OkStatus();
  }

  // Splits the rows of each matrix into evenly sized batches.
  absl::Status AddBatches(const PanelBank& bank, const RowKernels& kernels,
                          absl::Span<const LinearRow> rows, int64_t segment) {
    const int64_t cols = bank.GetColumnCount(segment);
    const int64_t row_bytes = RoundUp(cols, kChunkCols) * kernels.activation_bytes;
    // The single-row kernel is fastest with two panels per call.
    const int64_t panels_per_task = bank.panel_count() >= 2 * pool_.thread_count() ? 2 : 1;
    const int64_t task_count = CeilDiv(bank.panel_count(), panels_per_task);
    // If there are too few panels to occupy all threads, smaller batches provide more tasks.
    const int64_t max_rows = std::clamp<int64_t>(
        kWaveBytes / row_bytes, 1,
        task_count * bank.segment_count() >= 8 * pool_.thread_count() ? kMaxBatchRows
                                                                      : kSmallBatchRows);
    while (!rows.empty()) {
      const int64_t remaining =
          std::ranges::upper_bound(rows, rows[0].matrix, {}, &LinearRow::matrix) - rows.begin();
      const int64_t count = CeilDiv(remaining, CeilDiv(remaining, max_rows));
      if (wave_.bytes + count * row_bytes > kWaveBytes) NC_RETURN_IF_ERROR(Flush());
      batches_.push_back({&bank, &kernels, rows.first(count), segment, panels_per_task, wave_.bytes,
                          wave_.row_count, wave_.task_count});
      wave_.bytes += count * row_bytes;
      wave_.row_count += count;
      wave_.task_count += task_count;
      wave_.pack_work += count * cols;
      wave_.multiply_work += (count + 2) * bank.grid().rows * cols / 8;
      rows.remove_prefix(count);
    }
    return absl::OkStatus();
  }

  const Batch& FindBatch(int64_t index, int64_t Batch::* first_index) const {
    return *(std::ranges::upper_bound(batches_, index, {}, first_index) - 1);
  }

  void PackRow(int64_t row, uint8_t* packed) const {
    const Batch& batch = FindBatch(row, &Batch::first_row);
    const int64_t index = row - batch.first_row;
    const int64_t chunk_bytes = kChunkCols * batch.kernels->activation_bytes;
    batch.kernels->pack(batch.rows[index], batch.bank->GetColumnCount(batch.segment),
                        batch.bank->activation_prescale(),
                        packed + batch.packed_offset + index * chunk_bytes,
                        std::ssize(batch.rows) * chunk_bytes);
  }

  // Runs the tasks in [begin, end) that belong to the first one's batch. Returns the next task.
  int64_t RunTasks(int64_t begin, int64_t end, const uint8_t* packed) const {
    const Batch& batch = FindBatch(begin, &Batch::first_task);
    const int64_t first_panel = (begin - batch.first_task) * batch.panels_per_task;
    const int64_t panel_count =
        std::min((end - begin) * batch.panels_per_task, batch.bank->panel_count() - first_panel);
    batch.kernels->multiply(batch.bank->GetPanel(batch.rows[0].matrix, first_panel, batch.segment),
                            panel_count, packed + batch.packed_offset, batch.rows.data(),
                            std::ssize(batch.rows));
    return begin + CeilDiv(panel_count, batch.panels_per_task);
  }

  ThreadPool& pool_;
  std::vector<Batch> batches_;
  WaveTotals wave_;
  ScratchBuffer<WaveScheduler, kWaveBytes> scratch_;
  ScratchBuffer<LinearRow, kSegmentSumBytes> segment_sums_;
};

}  // namespace

absl::Status MultiplyRows(CpuContext context, absl::Span<const BankRows> products) {
  WaveScheduler scheduler(context.pool);
  std::vector<std::vector<LinearRow>> partitioned_rows;
  for (const auto& [bank, rows] : products) {
    if (rows.empty()) continue;
    const LinearKernels& kernels = bank->kernels();
    if (kernels.can_use_bf16_dot == nullptr || !bank->GetPanel(0, 0).has_column_pairs()) {
      NC_RETURN_IF_ERROR(scheduler.AddRows(*bank, kernels.f32_fma, rows));
      continue;
    }
    // The method depends only on the row's values, so its result is independent of the batch.
    auto& copy = partitioned_rows.emplace_back(rows.begin(), rows.end());
    const auto fma_rows = std::ranges::stable_partition(copy, [&](const LinearRow& row) {
      return kernels.can_use_bf16_dot(row, bank->grid().cols);
    });
    const absl::Span<const LinearRow> all_rows = copy;
    NC_RETURN_IF_ERROR(
        scheduler.AddRows(*bank, kernels.bf16_dot, all_rows.first(copy.size() - fma_rows.size())));
    NC_RETURN_IF_ERROR(scheduler.AddRows(*bank, kernels.f32_fma, all_rows.last(fma_rows.size())));
  }
  return scheduler.Flush();
}

absl::Status Linear(CpuContext context, const PanelBank& bank, absl::Span<const LinearCall> calls) {
  return ForEachRowGroup(bank.grid(), calls, [&](absl::Span<const LinearRow> rows) {
    return MultiplyRows(context, {{&bank, rows}});
  });
}

}  // namespace narrowcast::cpu
