#include "plan/allocator_model.h"

namespace gesso {
namespace {

// As in c10/core/AllocatorConfig.h.
constexpr int64_t mebibyte = 1 << 20;
constexpr int64_t least_block = 512, largest_small = mebibyte;
constexpr int64_t small_page = 2 * mebibyte, large_page = 20 * mebibyte;
constexpr int64_t own_segment_from = 10 * mebibyte;

int64_t rounded_up(int64_t size, int64_t multiple) { return (size + multiple - 1) / multiple * multiple; }

}  // namespace

void AllocatorModel::Pool::add_gap(int64_t start, int64_t size) {
  gaps.emplace(start, size);
  gaps_by_size.emplace(size, start);
}

void AllocatorModel::Pool::remove_gap(int64_t start) { gaps_by_size.erase({gaps.extract(start).mapped(), start}); }

AllocatorModel::AllocatorModel(bool expands) : expands_(expands), pools_{{{.page = large_page}, {.page = small_page}}} {
  if (!expands) return;
  for (Pool& pool : pools_) pool.add_gap(0, int64_t{1} << 60);
}

void AllocatorModel::add_segment(Pool& pool, int64_t size) {
  size = size < own_segment_from ? pool.page : rounded_up(size, small_page);
  pool.add_gap(pool.end, size);
  pool.segments.emplace(pool.end, size);
  pool.end += size + least_block;  // so that the gaps of two segments never merge
  held_ += size;
}

AllocatorModel::Block AllocatorModel::take(int64_t bytes) {
  Block block{.size = rounded_up(bytes, least_block), .small = bytes <= largest_small};
  Pool& pool = pools_[block.small ? 1 : 0];
  if (pool.gaps_by_size.empty() || pool.gaps_by_size.rbegin()->first < block.size) add_segment(pool, block.size);
  const auto [room, start] = *pool.gaps_by_size.lower_bound({block.size, 0});
  pool.remove_gap(block.start = start);
  if (!expands_ && !block.small && room - block.size <= largest_small) block.size = room;
  if (room > block.size) pool.add_gap(start + block.size, room - block.size);

  for (int64_t page = start / pool.page * pool.page; expands_ && page < start + block.size; page += pool.page)
    held_ += pool.segments.try_emplace(page, pool.page).second ? pool.page : 0;
  return block;
}

void AllocatorModel::give_back(const Block& block) {
  Pool& pool = pools_[block.small ? 1 : 0];
  int64_t start = block.start;
  int64_t end = block.start + block.size;
  if (const auto after = pool.gaps.find(end); after != pool.gaps.end()) {
    end += after->second;
    pool.remove_gap(after->first);
  }
  if (auto before = pool.gaps.lower_bound(start); before != pool.gaps.begin()) {
    if (--before; before->first + before->second == start) pool.remove_gap(start = before->first);
  }
  pool.add_gap(start, end - start);
}

void AllocatorModel::release_unused() {
  for (Pool& pool : pools_) {
    std::erase_if(pool.segments, [&](const auto& segment) {
      const auto [start, size] = segment;
      const auto after = pool.gaps.upper_bound(start);
      if (after == pool.gaps.begin()) return false;
      const auto [gap_start, gap_size] = *std::prev(after);
      if (gap_start + gap_size < start + size) return false;
      if (!expands_) pool.remove_gap(start);
      held_ -= size;
      return true;
    });
  }
}

}  // namespace gesso
