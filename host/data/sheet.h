#pragma once

#include <string>
#include <vector>

#include "util/size.h"

namespace gesso {

/// A table of images, with a label over each column and each row.
class Sheet {
 public:
  struct Column {
    std::string label;
    bool marked = false;
  };
  struct Row {
    std::string label;
    Size cell;
  };

  /// It has its labels and grey cells. An `Error` that ends with `way_out` if it would be too large.
  Sheet(const std::vector<Column>& columns, std::vector<Row> rows, const std::string& way_out);

  /// Of a cell's top left pixel.
  int64_t left(size_t column) const { return gap_ + static_cast<int64_t>(column) * (column_width_ + gap_); }
  int64_t top(size_t row) const { return tops_[row]; }

  /// Rows of three bytes a pixel, of that cell's size.
  void put(size_t row, size_t column, const uint8_t* rgb);

  std::string png() const;

 private:
  uint8_t* at(int64_t x, int64_t y) { return &rgb_[3 * (y * size_.width + x)]; }

  std::vector<Row> rows_;
  int64_t gap_ = 0, column_width_ = 0;
  std::vector<int64_t> tops_;
  Size size_;
  std::vector<uint8_t> rgb_;
};

}  // namespace gesso
