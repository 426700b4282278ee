// Line plots, as SVG for a page that has their styles.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace headrace::cli {

struct Point {
  double x = 0;  ///< On a scale of logarithms.
  std::string x_text;
  double y = 0;
  bool is_marked = false;
};

struct Line {
  std::string name;
  std::vector<Point> points;
};

struct Plot {
  std::string title;
  std::string x_title;
  std::string y_title;
  bool is_y_logarithmic = false;
  std::vector<Line> lines;
};

/// A figure with a caption and a legend; nothing if the plot has no line.
std::string figure_of(const Plot& plot);

/// The text, fit to stand in an element or a quoted attribute.
std::string html_text(std::string_view text);

}  // namespace headrace::cli
