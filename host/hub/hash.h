#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace gesso {

/// The hub knows a file in LFS by its SHA-256, and any other by git's SHA-1.
class HubHash {
 public:
  HubHash(bool by_git, int64_t size);

  void add(std::string_view bytes);
  /// Call it once.
  std::string hex();

 private:
  std::shared_ptr<evp_md_ctx_st> state_;
};

}  // namespace gesso
