#include "data/fingerprint.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

#include "data/image_codec.h"

namespace gesso {
namespace {

constexpr size_t side = 128;
constexpr double detail_unit = 8;

/// A number for each column, or for each row.
using Line = std::array<double, side>;
using Pixels = std::vector<uint8_t>;

double sum(const Line& line) { return std::reduce(line.begin(), line.end()); }
double dot(const Line& one, const Line& other) {
  return std::transform_reduce(one.begin(), one.end(), other.begin(), 0.);
}

struct Span {
  double start = 0, length = 0;
};

/// Without a hundredth of the weight at each end. A threshold would jump with noise, and this moves only a little.
Span bulk_of(Line weights) {
  for (double& weight : weights) weight += 1e-3;
  const auto place = [&](double share) {
    double left = share * sum(weights);
    size_t i = 0;
    while (left > weights[i]) left -= weights[i++];
    return static_cast<double>(i) + left / weights[i];
  };
  return {.start = place(0.01), .length = place(0.99) - place(0.01)};
}

int median_at_edges(const Pixels& pixels, size_t channel) {
  std::vector<uint8_t> values;
  for (size_t i = 0; i < side; ++i) {
    for (const size_t pixel : {i, (side - 1) * side + i, i * side, i * side + side - 1})
      values.push_back(pixels[3 * pixel + channel]);
  }
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

/// The columns and the rows in which it differs from its background. Of a photograph, that is nearly all.
std::pair<Span, Span> subject_of(const Pixels& pixels) {
  constexpr int noise = 8, full = 48;
  const std::array background{median_at_edges(pixels, 0), median_at_edges(pixels, 1), median_at_edges(pixels, 2)};
  Line columns{};
  Line rows{};
  for (size_t i = 0; i < side * side; ++i) {
    int difference = 0;
    for (size_t channel = 0; channel < 3; ++channel)
      difference = std::max(difference, std::abs(pixels[3 * i + channel] - background[channel]));
    const int ink = std::clamp(difference - noise, 0, full);
    columns[i % side] += ink;
    rows[i / side] += ink;
  }
  return {bulk_of(columns), bulk_of(rows)};
}

/// They fade towards the ends, where crops, watermarks and an outline that many subjects share would count most. All
/// but the first give 0 for a plain area.
std::vector<Line> cosines_over(Span span) {
  std::vector<Line> all(Fingerprint::frequencies);
  Line angles{};
  Line& window = all[0];
  for (size_t i = 0; i < side; ++i) {
    angles[i] = std::numbers::pi * std::clamp((static_cast<double>(i) + 0.5 - span.start) / span.length, 0.0, 1.0);
    window[i] = std::sin(angles[i]) + 1e-12;
  }
  for (const double total = sum(window); double& weight : window) weight /= total;
  for (size_t k = 1; k < all.size(); ++k) {
    for (size_t i = 0; i < side; ++i) all[k][i] = std::cos(static_cast<double>(k) * angles[i]);
    const double mean = dot(all[k], window);
    for (size_t i = 0; i < side; ++i) all[k][i] = std::numbers::sqrt2 * window[i] * (all[k][i] - mean);
  }
  return all;
}

std::vector<Line> cells_over(Span span) {
  std::vector<Line> all(Fingerprint::cells);
  const double width = span.length / Fingerprint::cells;
  for (size_t k = 0; k < all.size(); ++k) {
    const double start = span.start + static_cast<double>(k) * width;
    const auto passed = [&](size_t i) { return std::clamp((static_cast<double>(i) - start) / width, 0.0, 1.0); };
    for (size_t i = 0; i < side; ++i) all[k][i] = passed(i + 1) - passed(i);
  }
  return all;
}

/// The weighted sum of a mix of the channels for each pair of weights, row by row.
std::vector<double> project(const Pixels& pixels, const std::array<double, 3>& mix, const std::vector<Line>& across,
                            const std::vector<Line>& down) {
  std::vector<Line> by_row(across.size());
  for (size_t y = 0; y < side; ++y) {
    Line row{};
    for (size_t x = 0; x < side; ++x)
      row[x] = std::inner_product(mix.begin(), mix.end(), &pixels[3 * (y * side + x)], 0.0);
    for (size_t k = 0; k < across.size(); ++k) by_row[k][y] = dot(row, across[k]);
  }
  std::vector<double> sums;
  for (const Line& weights : down) {
    for (const Line& rows : by_row) sums.push_back(dot(rows, weights));
  }
  return sums;
}

}  // namespace

Fingerprint fingerprint_of(std::string_view file_bytes, Size size) {
  constexpr Size small{.width = side, .height = side};
  const Pixels pixels = image_codec().decode(file_bytes, {.scaled = small, .bucket = small}, Layer::on_white);
  const auto [across, down] = subject_of(pixels);
  Fingerprint print{.log_aspect = static_cast<float>(std::log(static_cast<double>(size.width) * across.length /
                                                              (static_cast<double>(size.height) * down.length)))};

  const std::vector<double> terms = project(pixels, {0.299, 0.587, 0.114}, cosines_over(across), cosines_over(down));
  for (size_t i = 0; i < terms.size(); ++i) {
    const double frequency = std::hypot(i / Fingerprint::frequencies, i % Fingerprint::frequencies);
    print.detail[i] = static_cast<int16_t>(std::lround(detail_unit * frequency * terms[i]));
  }
  auto* next = print.colours.data();
  for (const std::array<double, 3>& channel : {std::array{1., 0., 0.}, {0., 1., 0.}, {0., 0., 1.}}) {
    for (const double mean : project(pixels, channel, cells_over(across), cells_over(down)))
      *next++ = static_cast<uint8_t>(std::lround(mean));
  }
  return print;
}

// The detail's difference is relative, so that little of it on a plain ground counts as much as a lot.
bool are_alike(const Fingerprint& first, const Fingerprint& second) {
  constexpr double most_in_aspect = 0.15, most_in_detail = 0.12, noise = 5 * detail_unit;
  constexpr int most_in_a_cell = 80, most_in_the_mean = 24;
  if (std::abs(first.log_aspect - second.log_aspect) > most_in_aspect) return false;

  double apart = 0;
  double together = noise * noise;
  for (size_t i = 0; i < first.detail.size(); ++i) {
    const double one = first.detail[i];
    const double other = second.detail[i];
    apart += (one - other) * (one - other);
    together += one * one + other * other;
  }
  if (apart > most_in_detail * together) return false;

  int64_t total = 0;
  for (size_t i = 0; i < first.colours.size(); ++i) {
    const int difference = std::abs(first.colours[i] - second.colours[i]);
    if (difference > most_in_a_cell) return false;
    total += difference;
  }
  return total <= most_in_the_mean * std::ssize(first.colours);
}

}  // namespace gesso
