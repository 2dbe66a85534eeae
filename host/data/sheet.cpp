#include "data/sheet.h"

#include <gesso/error.h>

#include <algorithm>
#include <array>

#include "data/image_codec.h"
#include "util/printable.h"
#include "util/text.h"

namespace gesso {
namespace {

// Pillow refuses a third more pixels, and browsers a longer side.
constexpr int64_t most_cells = 1000, most_sheet_pixels = 130'000'000, longest_side = 65'000;
constexpr size_t longest_label = 600;  // bytes

using Colour = std::array<uint8_t, 3>;
constexpr Colour empty_cell{200, 200, 200}, marker{178, 236, 190};

}  // namespace

Sheet::Sheet(const std::vector<Column>& columns, std::vector<Row> rows, const std::string& way_out)
    : rows_(std::move(rows)) {
  const std::string shape =
      concat("A sheet of ", counted(std::ssize(rows_), "row"), " and ", counted(std::ssize(columns), "column"));
  if (const int64_t cells = std::ssize(rows_) * std::ssize(columns); cells > most_cells)
    fail(shape, " has ", cells, " images, and the limit is ", most_cells, ". ", way_out);
  for (const Row& row : rows_) column_width_ = std::max(column_width_, row.cell.width);
  const int64_t font = std::clamp<int64_t>(column_width_ / 24, 12, 48);
  gap_ = font / 2;

  std::vector<Lettering> heads;
  int64_t head_height = 0;
  for (const Column& column : columns) {
    const Size size = heads.emplace_back(image_codec().letter(column.label, font, 40 * font)).size;
    column_width_ = std::max(column_width_, size.width + 2 * gap_);
    head_height = std::max(head_height, size.height + 2 * gap_);
  }
  size_ = {.width = left(columns.size()), .height = head_height + 2 * gap_};
  std::vector<Lettering> sides;
  for (const Row& row : rows_) {
    sides.push_back(image_codec().letter(cut_short(row.label, longest_label, "…"), font,
                                         std::min(size_.width - 2 * gap_, 120 * font)));
    tops_.push_back(size_.height + sides.back().size.height + 2 * gap_);
    size_.height = tops_.back() + row.cell.height + gap_;
  }
  if (size_.area() > most_sheet_pixels || std::max(size_.width, size_.height) > longest_side) {
    fail(shape, " has ", size_, " pixels, and the limit is ", most_sheet_pixels / 1'000'000, " million, and ",
         longest_side, " on a side. ", way_out);
  }

  rgb_.assign(3 * size_.area(), 255);
  const auto fill = [&](int64_t x, int64_t y, Size area, const Colour& colour) {
    for (int64_t i = 0; i < area.area(); ++i) std::ranges::copy(colour, at(x + i % area.width, y + i / area.width));
  };
  const auto write = [&](int64_t x, int64_t y, const Lettering& text) {
    for (int64_t i = 0; i < text.size.area(); ++i) {
      uint8_t* pixel = at(x + i % text.size.width, y + i / text.size.width);
      std::transform(pixel, pixel + 3, pixel,
                     [&](uint8_t paper) { return static_cast<uint8_t>(paper * (255 - text.ink[i]) / 255); });
    }
  };
  for (size_t column = 0; column < columns.size(); ++column) {
    if (columns[column].marked) fill(left(column), gap_, {.width = column_width_, .height = head_height}, marker);
    write(left(column) + gap_, 2 * gap_, heads[column]);
    for (size_t row = 0; row < rows_.size(); ++row) fill(left(column), top(row), rows_[row].cell, empty_cell);
  }
  for (size_t row = 0; row < rows_.size(); ++row) write(gap_, top(row) - gap_ - sides[row].size.height, sides[row]);
}

void Sheet::put(size_t row, size_t column, const uint8_t* rgb) {
  const Size cell = rows_[row].cell;
  for (int64_t y = 0; y < cell.height; ++y)
    std::copy_n(rgb + 3 * y * cell.width, 3 * cell.width, at(left(column), top(row) + y));
}

std::string Sheet::png() const { return image_codec().encode_png(rgb_.data(), size_); }

}  // namespace gesso
