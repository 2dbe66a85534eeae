#pragma once

#include <optional>
#include <set>

#include "files/store.h"
#include "hub/blob.h"
#include "hub/http.h"

namespace gesso {

fs::path hub_cache_folder();

/// Whether text has the form "owner/name".
bool is_hub_id(const std::string& text);

/// A model on the Hugging Face hub, in the cache that huggingface_hub uses. It follows that library's variables. A
/// revision that is in the cache is kept, so a run's base model never changes under it.
class Repository final : public Store {
 public:
  explicit Repository(std::string id);

  /// The cached snapshot, without any request. It may not exist.
  static fs::path cached(const std::string& id);

  bool has(const std::string& name) override;
  /// Downloads the file unless it is in the cache, continuing an earlier attempt. Only bytes with the right hash stay.
  fs::path fetch(const std::string& name) override;

 private:
  /// Asks for the revision's files, and returns its commit.
  std::string list(const std::string& revision);
  HttpResponse ask(const HttpRequest& request, const std::string& what) const;
  void require_success(const HttpResponse& response, const std::string& what) const;
  Blob describe(const std::string& url, const std::string& name) const;
  void download(const std::string& url, const std::string& name, const Blob& blob) const;
  void fill(PartialBlob& partial, const std::string& url, const std::string& name, int64_t size) const;

  std::string id_, revision_;
  std::optional<std::set<std::string>> files_;
};

}  // namespace gesso
