#include "plot.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "headrace/error.hpp"

namespace headrace::cli {
namespace {

constexpr double width = 480;
constexpr double height = 270;
constexpr double left = 58;
constexpr double right = width - 24;
constexpr double top = 10;
constexpr double bottom = height - 42;
constexpr std::size_t colours = 6;

class Axes {
 public:
  explicit Axes(const Plot& plot) : is_logarithmic_(plot.is_y_logarithmic) {
    double lowest = HUGE_VAL;
    double highest = 0;
    for (const Line& line : plot.lines) {
      for (const Point& point : line.points) {
        x_ticks_[point.x] = point.x_text;
        lowest = std::min(lowest, point.y);
        highest = std::max(highest, point.y);
      }
    }
    if (is_logarithmic_) {
      y_ticks_ = {std::pow(10, std::floor(std::log10(lowest)))};
      do y_ticks_.push_back(y_ticks_.back() * 10);
      while (y_ticks_.back() < highest);
      return;
    }
    double step = std::pow(10, std::floor(std::log10(highest / 5)));
    for (const double factor : {2.0, 2.5, 2.0}) step *= highest / step > 6 ? factor : 1;
    y_ticks_ = {0};
    do y_ticks_.push_back(step * static_cast<double>(y_ticks_.size()));
    while (y_ticks_.back() < highest);
  }

  double x(double value) const {
    const double first = x_ticks_.begin()->first;
    const double span = std::log(x_ticks_.rbegin()->first / first);
    return left + 10 + (right - left - 10) * (span > 0 ? std::log(value / first) / span : 0.5);
  }

  double y(double value) const {
    const double share = is_logarithmic_ ? std::log(value / y_ticks_.front()) /
                                               std::log(y_ticks_.back() / y_ticks_.front())
                                         : value / y_ticks_.back();
    return bottom - (bottom - top) * share;
  }

  std::string svg() const {
    std::string text;
    for (const double tick : y_ticks_) {
      text += fmt::format(R"(<path class="grid" d="M{} {:.1f}H{}"/>)", left, y(tick), right);
      text += fmt::format(R"(<text x="{}" y="{:.1f}" text-anchor="end">{:g}</text>)", left - 6,
                          y(tick) + 4, tick);
    }
    double taken = 0;
    for (const auto& [tick, name] : x_ticks_) {
      const double half = 3.5 * static_cast<double>(name.size()) + 2;
      if (x(tick) - half < taken) continue;
      taken = x(tick) + half;
      text += fmt::format(R"(<text x="{:.1f}" y="{}">{}</text>)", x(tick), bottom + 17,
                          html_text(name));
    }
    return text;
  }

 private:
  bool is_logarithmic_;
  std::map<double, std::string> x_ticks_;
  std::vector<double> y_ticks_;
};

std::string svg_of(const Line& line, const Axes& axes, const std::string& unit) {
  std::string path;
  std::string dots;
  for (const Point& point : line.points) {
    path += fmt::format("{:.1f},{:.1f} ", axes.x(point.x), axes.y(point.y));
    dots += fmt::format(
        R"(<circle cx="{:.1f}" cy="{:.1f}" {}><title>{}, at {}: {:.3g} {}</title></circle>)",
        axes.x(point.x), axes.y(point.y), point.is_marked ? R"(r="6" class="marked")" : R"(r="3")",
        html_text(line.name), html_text(point.x_text), point.y, html_text(unit));
  }
  return fmt::format(R"(<polyline points="{}"/>{})", path, dots);
}

}  // namespace

std::string html_text(std::string_view text) {
  std::string out;
  for (const char c : printable(text)) {
    const bool is_markup = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    out += is_markup ? fmt::format("&#{};", static_cast<int>(c)) : std::string(1, c);
  }
  return out;
}

std::string figure_of(const Plot& plot) {
  if (plot.lines.empty()) return "";
  const Axes axes(plot);
  std::string lines;
  std::string legend;
  for (std::size_t i = 0; i < plot.lines.size(); ++i) {
    const Line& line = plot.lines[i];
    lines += fmt::format(R"(<g class="c{}">{}</g>)", i % colours, svg_of(line, axes, plot.y_title));
    legend +=
        fmt::format(R"(<span><i class="c{}"></i>{}</span> )", i % colours, html_text(line.name));
  }
  return fmt::format(
      R"svg(<figure><figcaption>{0}</figcaption><svg viewBox="0 0 {1} {2}" role="img" aria-label="{0}" text-anchor="middle">{3})svg"
      R"svg(<text x="{4}" y="{5}">{6}</text><text transform="translate(13 {7}) rotate(-90)">{8}</text>)svg"
      "{9}</svg><p>{10}</p></figure>\n",
      html_text(plot.title), width, height, axes.svg(), (left + right) / 2, height - 6,
      html_text(plot.x_title), (top + bottom) / 2, html_text(plot.y_title), lines, legend);
}

}  // namespace headrace::cli
