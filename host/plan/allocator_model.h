#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>

namespace gesso {

/// Places blocks as LibTorch's caching allocator does on one stream, to learn how much of a GPU it holds for them.
///
/// Sizes are rounded to 512 bytes. Those up to 1 MiB have a pool of their own. Each block takes the smallest gap that
/// holds it, and memory that has been taken from the driver is kept. With expandable segments a pool is one range of
/// addresses, whose pages are taken as blocks reach them. Without, a block that fits no gap gets a new segment.
class AllocatorModel {
 public:
  struct Block {
    int64_t start = 0, size = 0;
    bool small = false;
  };

  explicit AllocatorModel(bool expands);

  Block take(int64_t bytes);
  void give_back(const Block& block);

  /// Returns to the driver what no block touches.
  void release_unused();

  int64_t held_bytes() const { return held_; }

 private:
  struct Pool {
    int64_t page = 0;
    std::map<int64_t, int64_t> gaps;  ///< their sizes, by their starts
    std::set<std::pair<int64_t, int64_t>> gaps_by_size;
    std::map<int64_t, int64_t> segments;  ///< likewise. With expandable segments, the pages that are held
    int64_t end = 0;

    void add_gap(int64_t start, int64_t size);
    void remove_gap(int64_t start);
  };

  void add_segment(Pool& pool, int64_t size);

  bool expands_;
  std::array<Pool, 2> pools_;  ///< for large blocks, and for small ones
  int64_t held_ = 0;
};

}  // namespace gesso
