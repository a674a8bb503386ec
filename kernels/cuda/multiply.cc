#include "multiply.h"

#include <algorithm>
#include <vector>

#include "narrowcast/status_macros.h"

namespace narrowcast::cuda {
namespace {

// Above this many term rows per matrix, one wide pass is faster than several narrow passes.
constexpr int64_t kMaxNarrowTermRows = 3 * kNarrowPanelRows;

// These limit the scratch memory and the grid size of one launch.
constexpr int64_t kMaxTermBytes = int64_t{128} << 20;
constexpr int64_t kMaxOutputs = int64_t{1} << 31;

// A view of rows that are sorted by matrix index.
class RowBatch {
 public:
  explicit RowBatch(absl::Span<const LinearRow> rows) : rows_(rows) {}

  int GetMaxTermCount() const {
    int max_terms = 1;
    for (const LinearRow& row : rows_) {
      max_terms = std::max(max_terms, GetTermCount(row.input_dtype));
    }
    return max_terms;
  }

  // Returns whether the rows are uniform and contiguous, so that the kernels need no row table.
  bool IsContiguous(const Grid& grid) const {
    return std::ranges::adjacent_find(rows_, [&](const LinearRow& a, const LinearRow& b) {
             return a.matrix != b.matrix || a.bias != b.bias || a.input_dtype != b.input_dtype ||
                    a.bias_dtype != b.bias_dtype || a.output_dtype != b.output_dtype ||
                    a.activations + grid.cols * GetDtypeInfo(a.input_dtype).bytes !=
                        b.activations ||
                    a.output + grid.rows * GetDtypeInfo(a.output_dtype).bytes != b.output;
           }) == rows_.end();
  }

  Row GetRow(size_t index) const {
    const LinearRow& row = rows_[index];
    return {row.matrix,      row.activations, row.bias,        row.output,
            row.input_dtype, row.bias_dtype,  row.output_dtype};
  }

  std::vector<Row> MakeRowTable() const {
    std::vector<Row> table(rows_.size());
    for (size_t i = 0; i < table.size(); ++i) table[i] = GetRow(i);
    return table;
  }

  std::vector<RowSpan> MakeSpans(int64_t max_span_rows) const {
    std::vector<RowSpan> spans;
    for (int64_t i = 0; i < std::ssize(rows_); ++i) {
      if (i == 0 || rows_[i].matrix != rows_[i - 1].matrix ||
          spans.back().row_count == max_span_rows) {
        spans.push_back({i, 0});
      }
      ++spans.back().row_count;
    }
    return spans;
  }

 private:
  absl::Span<const LinearRow> rows_;
};

int ChoosePanelRows(MmaKind kind, int64_t term_row_count, int64_t matrix_count) {
  if (kind == MmaKind::kWgmma) return ChooseWgmmaPanelRows(CeilDiv(term_row_count, matrix_count));
  if (term_row_count <= kMinPanelRows * matrix_count) return kMinPanelRows;
  return term_row_count <= kMaxNarrowTermRows * matrix_count ? kNarrowPanelRows : kWidePanelRows;
}

absl::Status LaunchRows(Workspace& workspace, const DeviceBank& bank,
                        absl::Span<const LinearRow> rows) {
  const Workspace::Scope scope(workspace);
  Gpu& gpu = workspace.gpu();
  cudaStream_t stream = workspace.stream();
  const RowBatch batch(rows);
  const Grid& grid = bank.weights().grid;
  LinearParams params = {.weights = bank.weights(),
                         .row_count = std::ssize(rows),
                         .first_row = batch.GetRow(0),
                         .term_count = batch.GetMaxTermCount()};
  const bool is_contiguous = batch.IsContiguous(grid);
  if (!is_contiguous) {
    NC_ASSIGN_OR_RETURN(params.rows, workspace.UploadTable(batch.MakeRowTable()));
  }
  if (!bank.is_tiled()) return gpu.ToStatus(MultiplySimt(params, stream));

  const int64_t term_row_count = params.row_count * params.term_count;
  const int panel_rows = ChoosePanelRows(params.weights.mma_kind, term_row_count,
                                         std::ssize(batch.MakeSpans(params.row_count)));
  params.span_rows = panel_rows / params.term_count;
  const std::vector<RowSpan> spans = batch.MakeSpans(params.span_rows);
  params.span_count = std::ssize(spans);
  if (rows.front().matrix != rows.back().matrix) {
    NC_ASSIGN_OR_RETURN(params.spans, workspace.UploadTable(spans));
  }

  if (is_contiguous && params.first_row.input_dtype == Dtype::kBf16 && grid.cols % kTileCols == 0) {
    params.term_rows = params.first_row.activations;
  } else {
    NC_ASSIGN_OR_RETURN(uint8_t* const term_rows,
                        workspace.Allocate(term_row_count * GetTermRowBytes(params.weights)));
    NC_RETURN_IF_ERROR(gpu.ToStatus(SplitActivations(params, term_rows, stream)));
    params.term_rows = term_rows;
  }
  if (params.weights.mma_kind == MmaKind::kWgmma)
    return gpu.ToStatus(MultiplyWgmma(params, stream));
  return gpu.ToStatus(panel_rows == kWidePanelRows ? MultiplyWide(params, stream)
                                                   : MultiplyNarrow(params, stream));
}

}  // namespace

absl::Status Multiply(Workspace& workspace, const DeviceBank& bank,
                      absl::Span<const LinearRow> rows) {
  const Weights& weights = bank.weights();
  const int64_t row_bytes = RowBatch(rows).GetMaxTermCount() * GetTermRowBytes(weights);
  const int64_t rows_per_launch =
      std::max<int64_t>(1, std::min(kMaxTermBytes / row_bytes, kMaxOutputs / weights.grid.rows));
  for (int64_t first_row = 0; first_row < std::ssize(rows); first_row += rows_per_launch) {
    NC_RETURN_IF_ERROR(LaunchRows(workspace, bank, rows.subspan(first_row, rows_per_launch)));
  }
  return absl::OkStatus();
}

}  // namespace narrowcast::cuda
