#include "cli/output/comparison_page.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "cli/output/formatting.h"

namespace narrowcast::cli {
namespace {

constexpr char kHtmlHead[] = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --text: #1c2026; --muted: #59626e; --border: #d8dce2;
  --surface: #fff; --accent: #1765c1; --highlight: 226 104 20; }
@media (prefers-color-scheme: dark) { :root { --text: #e4e7eb; --muted: #9ba5b1; --border: #363c45;
  --surface: #15181c; --accent: #6cb0ff; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--text); background: var(--surface);
  max-width: 62rem; margin: 0 auto; padding: 1rem 1rem 3rem; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; } h2 { font-size: 1.15rem; margin: 2rem 0 .25rem; }
p, small { color: var(--muted); } p { margin: .25rem 0 .75rem; } summary { cursor: pointer; }
.wide { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .6rem; border-bottom: 1px solid var(--border); text-align: right;
  white-space: nowrap; vertical-align: top; }
th:first-child { text-align: left; white-space: normal; min-width: 9.5rem; position: sticky;
  left: 0; background: var(--surface); padding-left: 0; }
tbody th { font-weight: normal; } small { display: block; font-weight: normal; }
svg { width: 100%; max-width: 36rem; font-size: 11px; fill: var(--muted); }
svg line { stroke: var(--border); } svg .name { fill: var(--text); }
svg circle { fill: var(--accent); stroke: var(--surface); }
svg .range { stroke: var(--accent); stroke-width: 3; opacity: .4; }
svg .leader { stroke: var(--muted); stroke-width: .5; }
</style>
)";

constexpr size_t kMaxWorstLayers = 12;

// Escapes markup, control characters and Unicode bidirectional overrides.
std::string EscapeHtml(std::string_view text) {
  static constexpr char kBidiOverrides[] = {'\xe2', '\x80', '\xad', '\xe2', '\x80', '\xae'};
  return absl::StrReplaceAll(absl::Utf8SafeCHexEscape(text),
                             {{"\\\\", "\\"},
                              {"\\\"", "&quot;"},
                              {"\\'", "&#39;"},
                              {"&", "&amp;"},
                              {"<", "&lt;"},
                              {">", "&gt;"},
                              {{kBidiOverrides, 3}, "\\u202d"},
                              {{kBidiOverrides + 3, 3}, "\\u202e"}});
}

// <bdi> prevents untrusted `text` from changing the direction of the surrounding text.
std::string RenderUntrustedText(std::string_view text) {
  return absl::StrCat("<bdi>", EscapeHtml(text), "</bdi>");
}

std::string RenderPercent(double fraction) { return EscapeHtml(FormatPercent(fraction)); }

using Metric = std::function<double(const ErrorStats&)>;

std::string RenderTable(std::string_view header, std::string_view rows) {
  return absl::StrCat("<div class=wide><table><thead><tr>", header, "<tbody>\n", rows,
                      "</table></div>\n");
}

std::string RenderSummary(const Comparison& comparison) {
  std::string rows;
  for (size_t i = 0; i < comparison.totals.size(); ++i) {
    const auto& [stats, layer_count, bytes] = comparison.totals[i];
    absl::StrAppend(&rows, "<tr><th>", comparison.candidates[i].name());
    if (layer_count == 0) {
      rows += "<td colspan=7>no compatible layer\n";
      continue;
    }
    absl::StrAppendFormat(&rows, "<td>%s<td>%s<td>%.2f<td>%.1f dB<td>%s<td>%s<td>%d\n",
                          FormatSize(bytes), RenderPercent(stats.relative_error()),
                          stats.bits_per_element(), stats.snr_db(),
                          RenderPercent(stats.clamp_fraction()),
                          RenderPercent(stats.underflow_fraction()), layer_count);
  }
  return RenderTable(
      "<th>Format<th>Checkpoint<th>Error<th>Bits<th>SNR<th>Clamped<th>Vanished<th>Layers", rows);
}

struct ChartPoint {
  std::string name;
  double bits;
  double error;
  double min_error = INFINITY;  // The range of the per-layer errors.
  double max_error = 0;
};

std::vector<ChartPoint> MakeChartPoints(const Comparison& comparison) {
  std::vector<ChartPoint> points;
  for (size_t i = 0; i < comparison.totals.size(); ++i) {
    const auto& [stats, layer_count, bytes] = comparison.totals[i];
    if (layer_count == 0) continue;
    ChartPoint point{comparison.candidates[i].name(), stats.bits_per_element(),
                     stats.relative_error()};
    for (const LayerResult& layer : comparison.layers) {
      if (!layer.stats[i].ok()) continue;
      point.min_error = std::min(point.min_error, layer.stats[i]->relative_error());
      point.max_error = std::max(point.max_error, layer.stats[i]->relative_error());
    }
    points.push_back(std::move(point));
  }
  std::ranges::stable_sort(points, {}, &ChartPoint::error);
  return points;
}

// Returns 1, 2 or 5 times a power of ten, such that at most six ticks cover `max_value`.
double ComputeTickStep(double max_value) {
  const double power = std::pow(10, std::floor(std::log10(max_value / 6)));
  for (const double step : {power, 2 * power, 5 * power}) {
    if (6 * step >= max_value) return step;
  }
  return 10 * power;
}

std::string RenderChart(const Comparison& comparison) {
  constexpr double kLeft = 40, kRight = 270, kTop = 14, kBottom = 244, kLineHeight = 13;
  const std::vector<ChartPoint> points = MakeChartPoints(comparison);
  double max_bits = 0;
  double max_error = 0.01;
  for (const ChartPoint& point : points) {
    max_bits = std::max(max_bits, point.bits);
    max_error = std::max(max_error, point.max_error);
  }
  const double x_step = ComputeTickStep(max_bits);
  const double y_step = ComputeTickStep(max_error);
  const int x_tick_count = static_cast<int>(max_bits / x_step) + 1;
  const int y_tick_count = static_cast<int>(max_error / y_step) + 1;
  const auto to_x = [&](double bits) {
    return std::lerp(kLeft, kRight, bits / x_step / x_tick_count);
  };
  const auto to_y = [&](double error) {
    return std::lerp(kBottom, kTop, error / y_step / y_tick_count);
  };

  std::string svg = "<svg viewBox='0 0 400 284' role=img aria-label='Error against size'>\n";
  const auto add_line = [&](const char* css_class, double x1, double y1, double x2, double y2) {
    absl::StrAppendFormat(&svg, "<line class=%s x1=%.1f y1=%.1f x2=%.1f y2=%.1f />", css_class, x1,
                          y1, x2, y2);
  };
  const auto add_label = [&](const char* attribute, double x, double y, const std::string& text) {
    absl::StrAppendFormat(&svg, "<text %s x=%.1f y=%.1f>%s</text>\n", attribute, x, y + 4, text);
  };
  for (int i = 0; i <= y_tick_count; ++i) {
    add_line("grid", kLeft, to_y(i * y_step), kRight, to_y(i * y_step));
    add_label("text-anchor=end", kLeft - 5, to_y(i * y_step), absl::StrCat(100 * i * y_step, "%"));
  }
  for (int i = 0; i <= x_tick_count; ++i) {
    add_label("text-anchor=middle", to_x(i * x_step), kBottom + 12, absl::StrCat(i * x_step));
  }
  add_label("text-anchor=middle", (kLeft + kRight) / 2, kBottom + 28,
            "bits per weight, including scales");

  // The labels form a column, each as close to its point's y as possible without overlapping.
  double label_y = kBottom + kLineHeight;
  for (size_t i = 0; i < points.size(); ++i) {
    const ChartPoint& point = points[i];
    const double min_y = kTop + kLineHeight * static_cast<double>(points.size() - 1 - i);
    label_y = std::max(std::min(to_y(point.error), label_y - kLineHeight), min_y);
    const double x = to_x(point.bits);
    add_line("range", x, to_y(point.min_error), x, to_y(point.max_error));
    add_line("leader", x, to_y(point.error), kRight + 12, label_y);
    add_label("class=name", kRight + 15, label_y, point.name);
    absl::StrAppendFormat(&svg, "<circle cx=%.1f cy=%.1f r=4 />\n", x, to_y(point.error));
  }
  return svg + "</svg>\n";
}

// A cell's shading increases with its excess over the format's value for all layers.
std::string RenderLayerTable(const Comparison& comparison, const std::vector<size_t>& layers,
                             const Metric& metric, bool with_sizes = false) {
  if (layers.empty()) return "<p>None, in any format.</p>\n";
  std::string header = "<th>Layer";
  for (const auto& candidate : comparison.candidates) {
    absl::StrAppend(&header, "<th>", absl::StrReplaceAll(candidate.name(), {{":", "<small>"}}),
                    candidate.rule ? "</small>" : "");
  }
  std::string rows;
  for (const size_t index : layers) {
    const LayerResult& layer = comparison.layers[index];
    absl::StrAppend(&rows, "<tr><th>", RenderUntrustedText(layer.weight->name));
    if (with_sizes) absl::StrAppend(&rows, "<small>", FormatShape(layer.weight->shape), "</small>");
    for (size_t i = 0; i < layer.stats.size(); ++i) {
      if (!layer.stats[i].ok()) {
        absl::StrAppend(&rows, "<td title=\"", EscapeHtml(layer.stats[i].status().message()),
                        "\">no fit");
        continue;
      }
      const double value = metric(*layer.stats[i]);
      const double overall = metric(comparison.totals[i].stats);
      const double opacity = 0.7 * (value - overall) / (value + 0.001);  // 0.001 damps tiny values.
      rows += opacity > 0.01
                  ? absl::StrFormat("<td style='background:rgb(var(--highlight)/%.2f)'>", opacity)
                  : "<td>";
      rows += RenderPercent(value);
      if (with_sizes) rows += "<small>" + FormatSize(layer.stats[i]->bytes) + "</small>";
    }
    rows += "\n";
  }
  return RenderTable(header, rows);
}

// Shows the layers whose `metric` most exceeds a format's value for all layers.
std::string RenderWorstLayers(const Comparison& comparison, const Metric& metric) {
  std::vector<double> excess(comparison.layers.size(), -INFINITY);
  std::vector<size_t> layers;
  for (size_t index = 0; index < excess.size(); ++index) {
    for (size_t i = 0; i < comparison.totals.size(); ++i) {
      const absl::StatusOr<ErrorStats>& stats = comparison.layers[index].stats[i];
      if (!stats.ok() || metric(*stats) == 0) continue;
      excess[index] = std::max(excess[index], metric(*stats) - metric(comparison.totals[i].stats));
    }
    if (std::isfinite(excess[index])) layers.push_back(index);
  }
  std::ranges::stable_sort(layers, {}, [&](size_t index) { return -excess[index]; });
  layers.resize(std::min(layers.size(), kMaxWorstLayers));
  return RenderLayerTable(comparison, layers, metric);
}

std::string RenderSensitivityTable(std::span<const SensitivityGroup> groups, double max_fraction) {
  constexpr size_t kMaxVisibleNames = 3;
  std::string rows;
  for (const SensitivityGroup& group : groups) {
    rows += "<tr><th>";
    for (size_t i = 0; i < group.weights.size(); ++i) {
      if (i == kMaxVisibleNames) {
        absl::StrAppend(&rows, "<details><summary>", group.weights.size() - i, " more</summary>");
      }
      absl::StrAppend(&rows, "<div>", RenderUntrustedText(group.weights[i]->name), "</div>");
    }
    if (group.weights.size() > kMaxVisibleNames) rows += "</details>";
    absl::StrAppendFormat(&rows, "<td style='background:rgb(var(--highlight)/%.2f)'>%s<td>%s\n",
                          max_fraction > 0 ? 0.6 * group.loss_fraction / max_fraction : 0,
                          RenderPercent(group.loss_fraction),
                          RenderPercent(group.element_fraction));
  }
  return RenderTable("<th>Layers<th>Loss<th>Weights", rows);
}

std::string RenderSensitivities(const SensitivityRanking& ranking) {
  const std::span groups = ranking.groups;
  const size_t visible_count = std::min(groups.size(), kMaxWorstLayers);
  const double max_fraction = groups.front().loss_fraction;
  std::string html = absl::StrCat(
      "<h2>The most sensitive layers</h2>\n<p>Each group's share of the model's loss in ",
      ranking.format->name, ", measured on calibration text, and its share of the weights.</p>\n",
      RenderSensitivityTable(groups.first(visible_count), max_fraction));
  if (visible_count == groups.size()) return html;
  return absl::StrCat(
      html, "<details><summary>", groups.size() - visible_count, " less sensitive</summary>\n",
      RenderSensitivityTable(groups.subspan(visible_count), max_fraction), "</details>\n");
}

std::string RenderSkipped(const Comparison& comparison) {
  std::string html;
  for (const auto& [reason, names] : comparison.skipped) {
    absl::StrAppend(&html, "<details><summary>", names.size(),
                    " skipped: ", RenderUntrustedText(reason), "</summary><ul>\n");
    for (const std::string& name : names) html += "<li>" + RenderUntrustedText(name) + "\n";
    html += "</ul></details>\n";
  }
  return html;
}

}  // namespace

std::string RenderComparisonPage(const Comparison& comparison,
                                 const std::optional<SensitivityRanking>& ranking) {
  const std::string path = comparison.checkpoint.path().string();
  std::vector<size_t> all_indices(comparison.layers.size());
  std::ranges::iota(all_indices, 0);
  return absl::StrCat(
      kHtmlHead, "<title>narrowcast compare: ", EscapeHtml(path), "</title>\n",
      "<h1>Size and error by format</h1>\n<p>", RenderUntrustedText(path), " has a size of ",
      FormatSize(comparison.checkpoint_bytes),
      ". Error is the RMS error divided by the RMS of the weights.</p>\n",
      RenderSummary(comparison),
      "<h2>Error against size</h2>\n<p>Each point is the total over all layers. Its bar spans from "
      "the best layer to the worst.</p>\n",
      RenderChart(comparison), ranking ? RenderSensitivities(*ranking) : "",
      "<h2>The worst layers</h2>\n<p>Shading shows how far a layer's error exceeds its "
      "format's total. <code>quantize --exclude NAME</code> skips a layer.</p>\n",
      RenderWorstLayers(comparison, &ErrorStats::relative_error),
      "<h2>Clamping</h2>\n<p>The fraction of weights that exceed their block's largest "
      "code by over half a step.</p>\n",
      RenderWorstLayers(comparison, &ErrorStats::clamp_fraction),
      "<h2>Underflow</h2>\n<p>The fraction of non-zero weights that become zero.</p>\n",
      RenderWorstLayers(comparison, &ErrorStats::underflow_fraction),
      "<h2>All tensors</h2>\n<details><summary>", all_indices.size(),
      " compared: error and size</summary>\n",
      RenderLayerTable(comparison, all_indices, &ErrorStats::relative_error, /*with_sizes=*/true),
      "</details>\n", RenderSkipped(comparison), "</html>\n");
}

}  // namespace narrowcast::cli
