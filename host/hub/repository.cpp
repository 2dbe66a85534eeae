#include "hub/repository.h"

#include <gesso/error.h>
#include <gesso/log.h>

#include <algorithm>
#include <fstream>

#include "files/atomic_write.h"
#include "hub/account.h"
#include "hub/retry.h"
#include "util/json.h"
#include "util/progress.h"
#include "util/system.h"
#include "util/text.h"

namespace gesso {
namespace {

std::string first_word(const fs::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

fs::path repository_folder(std::string id) {
  return hub_cache_folder() / ("models--" + id.replace(id.find('/'), 1, "--"));
}

/// The server's words become file names, so they must be plain.
bool is_plain_name(std::string_view text) {
  const auto plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.';
  };
  return !text.empty() && text[0] != '.' && std::ranges::all_of(text, plain);
}

/// A commit's files never change, so their list is kept.
fs::path listing_file(const std::string& commit) { return user_cache_folder() / "hub-listings" / (commit + ".json"); }

}  // namespace

fs::path hub_cache_folder() {
  return resolve(fs::current_path(), variable("HF_HUB_CACHE", variable("HUGGINGFACE_HUB_CACHE", hub_home() / "hub")));
}

bool is_hub_id(const std::string& text) {
  const size_t slash = text.find('/');
  return slash != std::string::npos && is_plain_name(text.substr(0, slash)) && is_plain_name(text.substr(slash + 1)) &&
         !text.ends_with(".safetensors") && !text.ends_with(".sft") && !text.ends_with(".gguf");
}

fs::path Repository::cached(const std::string& id) {
  const std::string commit = first_word(repository_folder(id) / "refs/main");
  return repository_folder(id) / "snapshots" / (is_plain_name(commit) ? commit : "none");
}

Repository::Repository(std::string id) : Store(cached(id)), id_(std::move(id)), revision_(path("").filename()) {
  if (fs::exists(path(""))) return;
  revision_ = list("main");
  write_file(repository_folder(id_) / "refs/main", revision_);
  move_root(cached(id_));
  make_folder(path(""));
}

HttpResponse Repository::ask(const HttpRequest& request, const std::string& what) const {
  if (hub_is_offline())
    fail(what, " is not in the cache at ", repository_folder(id_).string(),
         ", and HF_HUB_OFFLINE is set. Unset it to download.");
  for (Retry retry(what);;) {
    HttpResponse response = http(request);
    if (retry.after(response)) continue;
    require_success(response, what);
    return response;
  }
}

void Repository::require_success(const HttpResponse& response, const std::string& what) const {
  const int64_t status = response.status;
  if (status == 401 || status == 403) {
    fail("The hub refuses ", what, " (status ", status,
         "), so the model is gated, private or misspelt. For access, accept its terms at ", hub_endpoint(), "/", id_,
         hub_token().empty() ? ", and set HF_TOKEN to a token of that account."
                             : " with the account that your token is of.");
  }
  if (status == 404)
    fail(what, " is not on the hub at ", hub_endpoint(), ", nor is it a local path. Check the spelling.");
  if (status / 100 != 2 || !response.failure.empty()) {
    fail("Cannot get ", what, " from ", hub_endpoint(), ": ",
         response.failure.empty() ? concat("status ", status) : response.failure,
         ". Check the connection and try again, or give a local folder.");
  }
}

std::string Repository::list(const std::string& revision) {
  const bool known = fs::exists(listing_file(revision));
  const std::string text =
      known
          ? concat(std::ifstream(listing_file(revision)).rdbuf())
          : ask({.url = concat(hub_endpoint(), "/api/models/", id_, "/revision/", revision), .token = hub_token()}, id_)
                .body;
  try {
    const Json answer = parse_json(text, "The hub's answer");
    std::string commit = answer.at("sha");
    if (!is_plain_name(commit)) fail(hub_endpoint(), " gives ", id_, " no valid commit. Check HF_ENDPOINT.");
    files_.emplace();
    for (const Json& file : answer.at("siblings")) files_->insert(file.at("rfilename").get<std::string>());
    if (!known) write_file(listing_file(commit), text);
    return commit;
  } catch (const Json::exception&) {
    fail(hub_endpoint(), " does not answer as the Hugging Face hub does. Check HF_ENDPOINT.");
  }
}

bool Repository::has(const std::string& name) {
  if (Store::has(name)) return true;
  try {
    if (!files_) list(revision_);
  } catch (const Error& error) {
    if (!hub_is_offline()) log::warn(concat("Using only the cached files of ", id_, ". ", error.what()));
    files_.emplace();
  }
  return files_->contains(name);
}

// Large files are redirected to a storage server, whose own ETag is no checksum.
Blob Repository::describe(const std::string& url, const std::string& name) const {
  HttpResponse response = ask({.url = url, .token = hub_token(), .head_only = true}, concat(id_, "/", name));
  auto& headers = response.headers;
  const bool linked = headers.contains("x-linked-etag");
  std::string tag = headers[linked ? "x-linked-etag" : "etag"];
  if (tag.starts_with("W/")) tag.erase(0, 2);
  std::erase(tag, '"');
  const std::string size = headers[headers.contains("x-linked-size") ? "x-linked-size" : "content-length"];
  if (!is_plain_name(tag) || size.empty())
    fail(hub_endpoint(), " gives ", name, " no ETag or size. Check HF_ENDPOINT.");
  const bool from_hub = linked || response.url.starts_with(hub_endpoint() + "/") ||
                        response.url.ends_with(url.substr(hub_endpoint().size()));
  return {.file = repository_folder(id_) / "blobs" / tag,
          .size = std::strtoll(size.c_str(), nullptr, 10),
          .hash = from_hub && is_hub_hash(tag) ? tag : ""};
}

fs::path Repository::fetch(const std::string& name) {
  if (Store::has(name)) return path(name);
  const std::string url = concat(hub_endpoint(), "/", id_, "/resolve/", revision_, "/", name);
  const Blob blob = describe(url, name);
  const BlobLock lock(blob, name);
  if (Store::has(name)) return path(name);
  if (!is_whole(blob)) download(url, name, blob);

  const Draft link(path(name));  // it replaces a link whose blob had been deleted, or that another machine has made
  fs::create_symlink(blob.file.lexically_relative(path(name).parent_path()), link.path());
  link.publish();
  return path(name);
}

void Repository::download(const std::string& url, const std::string& name, const Blob& blob) const {
  if (blob.hash.empty())
    log::warn(concat(hub_endpoint(), " gives no hash for ", name, ", so only its size is checked."));
  for (const bool resumes : {true, false}) {
    PartialBlob partial(blob, resumes);
    fill(partial, url, name, blob.size);
    if (partial.publish()) return;
    if (resumes) log::warn(concat("The download of ", name, " does not match its hash, so it starts afresh."));
  }
  fail("The download of ", id_, "/", name, " from ", hub_endpoint(),
       " does not match its hash, twice, and nothing of it ",
       "was kept. Check any proxy or mirror on the way, and try again later.");
}

void Repository::fill(PartialBlob& partial, const std::string& url, const std::string& name, int64_t size) const {
  struct TooLong : std::exception {};
  constexpr int mebibyte_bits = 20;
  int64_t shown = partial.size() >> mebibyte_bits;
  Progress progress("Downloading " + name + " (MiB)", shown, size >> mebibyte_bits);
  Retry retry(concat(id_, "/", name));
  for (int64_t furthest = partial.size(); partial.size() < size;) {
    bool starting = true;
    const auto receive = [&](int64_t status, std::string_view piece) {
      if (std::exchange(starting, false) && status != 206) partial.clear();  // it sends the whole file
      partial.add(piece);
      if (partial.size() > size) throw TooLong();
      for (; shown < partial.size() >> mebibyte_bits; ++shown) progress.advance();
    };
    HttpResponse response;
    try {
      response = http({.url = url, .token = hub_token(), .from_byte = partial.size(), .receive = receive});
    } catch (const TooLong&) {
      return;
    }
    if (partial.size() == size || (response.status / 100 == 2 && response.failure.empty())) return;
    if (partial.size() > furthest) retry.forgive();
    furthest = std::max(furthest, partial.size());
    if (retry.after(response)) continue;
    if (partial.size() == 0 || response.status / 100 == 4) require_success(response, concat(id_, "/", name));
    fail("The download of ", id_, "/", name, " stopped at ", partial.size(), " of ", size, " bytes (",
         response.failure.empty() ? concat("status ", response.status) : response.failure,
         "). Run the command again to continue it.");
  }
}

}  // namespace gesso
