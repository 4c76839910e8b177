#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <string_view>

#include "bench/serving.h"

namespace forerun {
namespace {

// A panel's cell, and the frame of its axes within it, in pixels.
constexpr int kCellWidth = 480, kCellHeight = 320;
constexpr int kFrameLeft = 80, kFrameTop = 40, kFrameWidth = 380, kFrameHeight = 225;
constexpr int kLegendRow = 22;

// From Okabe and Ito's palette, which colour-blind readers can tell apart.
constexpr std::array kServerColours{"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"};

// The style of a percentile's curve. The markers differ too, since a single concurrency draws no lines.
struct Stroke {
  const char* dashes;
  const char* marker;  // an SVG path, relative to the point
};
constexpr std::array<Stroke, kPercentiles.size()> kStrokes{
    {{"none", "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0"}, {"7 4", "m-4-4h8v8h-8z"}, {"2 3", "m0-6l5 9h-10z"}}};

struct PlotPoint {
  double x, y;
};

std::string svg_text(PlotPoint at, std::string_view text, std::string_view attributes) {
  std::string escaped;
  for (const char c : text) {
    if (c == '&' || c == '<' || c == '>') {
      escaped += fmt::format("&#{};", static_cast<int>(c));
    } else {
      escaped += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
    }
  }
  return fmt::format("<text x='{:.1f}' y='{:.1f}' {}>{}</text>\n", at.x, at.y, attributes, escaped);
}

std::string svg_curve(const std::vector<PlotPoint>& points, const char* colour, const Stroke& stroke) {
  std::string line, markers;
  for (const auto [x, y] : points) {
    line += fmt::format("{:.1f},{:.1f} ", x, y);
    markers += fmt::format("M{:.1f} {:.1f}{}", x, y, stroke.marker);
  }
  return fmt::format(
      "<polyline points='{0}' fill='none' stroke='{1}' stroke-width='1.5' stroke-dasharray='{2}'/>"
      "<path d='{3}' fill='{1}'/>\n",
      line, colour, stroke.dashes, markers);
}

// Linear from zero or, where allowed, logarithmic if a linear axis would flatten the small values.
class VerticalAxis {
 public:
  VerticalAxis(const std::vector<std::vector<double>>& values, bool may_be_logarithmic) {
    double least = HUGE_VAL, most = 0;
    for (const std::vector<double>& column : values) {
      for (const double value : column) {
        if (value > 0) least = std::min(least, value);
        most = std::max(most, value);
      }
    }
    logarithmic_ = may_be_logarithmic && most > 30 * least;
    if (most == 0) most = 1;
    double step = std::pow(10, std::floor(std::log10(logarithmic_ ? least : most / 5)));
    if (!logarithmic_) step *= most <= 6 * step ? 1 : most <= 12 * step ? 2 : most <= 30 * step ? 5 : 10;
    ticks_ = {logarithmic_ ? step : 0};
    while (ticks_.back() < most) ticks_.push_back(logarithmic_ ? 10 * ticks_.back() : ticks_.back() + step);
  }

  const std::vector<double>& ticks() const { return ticks_; }
  bool is_logarithmic() const { return logarithmic_; }

  double y(double value) const {
    const double low = ticks_.front(), high = ticks_.back();
    const double share =
        logarithmic_ ? std::log(std::max(value, low) / low) / std::log(high / low) : value / high;
    return kFrameHeight * (1 - share);
  }

 private:
  bool logarithmic_;
  std::vector<double> ticks_;
};

struct PlotPanel {
  const char* title;
  const char* unit;
  Latency ServingResult::* latency;  // null for throughput

  // A value for each curve.
  std::vector<double> values(const ServingResult& result) const {
    if (latency == nullptr) return {result.tokens_per_second()};
    const Latency& seconds = result.*latency;
    if (!seconds) return {};
    std::vector<double> milliseconds;
    for (const double value : *seconds) milliseconds.push_back(1e3 * value);
    return milliseconds;
  }
};

// The origin is the frame's top left corner. The concurrencies are evenly spaced, in the order run.
std::string svg_panel(const ServingReport& report, const PlotPanel& panel) {
  const int servers = static_cast<int>(report.servers.size());
  const int levels = static_cast<int>(report.results.size()) / servers;
  std::vector<std::vector<double>> values(report.results.size());
  std::ranges::transform(report.results, values.begin(),
                         [&](const ServingResult& result) { return panel.values(result); });
  const VerticalAxis axis(values, panel.latency != nullptr);
  const auto x = [&](int level) { return kFrameWidth * (level + 0.5) / levels; };
  constexpr std::string_view kCentred = "text-anchor='middle'";

  std::string svg = svg_text({0, -14}, panel.title, "font-size='15' font-weight='bold'");
  svg += svg_text({kFrameWidth / 2.0, kFrameHeight + 38}, "concurrency", kCentred);
  svg += svg_text({-kFrameHeight / 2.0, -58},
                  fmt::format("{}{}", panel.unit, axis.is_logarithmic() ? ", log scale" : ""),
                  "text-anchor='middle' transform='rotate(-90)'");
  for (const double tick : axis.ticks()) {
    svg += fmt::format("<path d='M0 {:.1f}h{}' stroke='#ddd'/>", axis.y(tick), kFrameWidth);
    svg += svg_text({-7, axis.y(tick) + 4}, fmt::format("{:.7g}", tick), "text-anchor='end'");
  }
  svg += fmt::format("<path d='M0 0v{}h{}' fill='none' stroke='#444'/>\n", kFrameHeight, kFrameWidth);
  for (int level = 0; level < levels; ++level)
    svg += svg_text({x(level), kFrameHeight + 18},
                    std::to_string(report.results[level * servers].concurrency), kCentred);
  for (int server = 0; server < servers; ++server) {
    // Shifted sideways, so that equal curves do not hide each other.
    const double shift = (levels == 1 ? 30 : 6) * (server - (servers - 1) / 2.0);
    for (std::size_t curve = 0; curve < kStrokes.size(); ++curve) {
      std::vector<PlotPoint> points;
      for (int level = 0; level < levels; ++level) {
        const std::vector<double>& column = values[level * servers + server];
        if (curve < column.size()) points.push_back({x(level) + shift, axis.y(column[curve])});
      }
      if (!points.empty())
        svg += svg_curve(points, kServerColours[server % kServerColours.size()], kStrokes[curve]);
    }
  }
  return svg;
}

// A row for the percentiles, then one for each server.
std::string svg_legend(const ServingReport& report) {
  std::string svg;
  const auto add = [&](PlotPoint at, const char* colour, const Stroke& stroke, const std::string& label) {
    svg += svg_curve({at, {at.x + 36, at.y}}, colour, stroke) + svg_text({at.x + 48, at.y + 4}, label, "");
  };
  for (std::size_t i = 0; i < kStrokes.size(); ++i)
    add({kFrameLeft + 110.0 * i, kLegendRow}, "#444", kStrokes[i], fmt::format("p{}", kPercentiles[i]));
  for (int i = 0; i < std::ssize(report.servers); ++i) {
    int failures = 0;
    for (const ServingResult& result : report.results) failures += result.server == i ? result.failures : 0;
    std::string label = fmt::format("{} at {}", report.servers[i].model, report.servers[i].url);
    if (report.turns > 1) label += fmt::format(", {} turns", report.turns);
    if (failures > 0) label += fmt::format(", FAILED REQUESTS: {}", failures);
    add({kFrameLeft, kLegendRow * (i + 2.0)}, kServerColours[i % kServerColours.size()], kStrokes[0], label);
  }
  return svg;
}

}  // namespace

std::string format_plot(const ServingReport& report) {
  const PlotPanel panels[] = {{"Throughput", "output tokens/s", nullptr},
                              {"Time to the first token", "ms", &ServingResult::first_token},
                              {"Time per output token", "ms", &ServingResult::per_token},
                              {"Gap between chunks", "ms", &ServingResult::chunk_gap}};
  const std::size_t top = kLegendRow * (report.servers.size() + 2);
  std::string svg = fmt::format(
      "<svg xmlns='http://www.w3.org/2000/svg' width='{0}' height='{1}' viewBox='0 0 {0} {1}' "
      "font-family='sans-serif' font-size='13'>\n<rect width='{0}' height='{1}' fill='white'/>\n{2}",
      2 * kCellWidth, top + 2 * kCellHeight, svg_legend(report));
  for (std::size_t i = 0; i < std::size(panels); ++i) {
    svg += fmt::format("<g transform='translate({} {})'>\n{}</g>\n", i % 2 * kCellWidth + kFrameLeft,
                       top + i / 2 * kCellHeight + kFrameTop, svg_panel(report, panels[i]));
  }
  return svg + "</svg>\n";
}

}  // namespace forerun
