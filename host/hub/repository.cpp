#include "hub/repository.h"

#include <fcntl.h>
#include <gesso/error.h>
#include <gesso/log.h>
#include <sys/file.h>

#include <algorithm>
#include <fstream>

#include "files/atomic_write.h"
#include "report/progress.h"
#include "util/json.h"
#include "util/system.h"
#include "util/text.h"

namespace gesso {
namespace {

std::string first_word(const fs::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

fs::path hub_home() {
  return resolve(fs::current_path(), variable("HF_HOME", user_cache_folder().parent_path() / "huggingface"));
}

fs::path repository_folder(std::string id) {
  return hub_cache_folder() / ("models--" + id.replace(id.find('/'), 1, "--"));
}

std::string endpoint() {
  const std::string url = variable("HF_ENDPOINT", "https://huggingface.co");
  return url.substr(0, url.find_last_not_of('/') + 1);
}

std::string token() { return std::string(trim(variable("HF_TOKEN", first_word(hub_home() / "token")))); }

bool offline() {
  return std::set<std::string>{"1", "on", "yes", "true"}.contains(ascii_lowercase(variable("HF_HUB_OFFLINE")));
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

fs::path hub_cache_folder() { return resolve(fs::current_path(), variable("HF_HUB_CACHE", hub_home() / "hub")); }

bool is_hub_id(const std::string& text) {
  const size_t slash = text.find('/');
  return slash != std::string::npos && is_plain_name(text.substr(0, slash)) && is_plain_name(text.substr(slash + 1)) &&
         !text.ends_with(".safetensors") && !text.ends_with(".sft");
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
  if (offline())
    fail(what, " is not in the cache at ", repository_folder(id_).string(),
         ", and HF_HUB_OFFLINE is set. Unset it to download.");
  HttpResponse response = http(request);
  const int64_t status = response.status;
  if (status == 401 || status == 403) {
    fail("The hub refuses ", what, " (status ", status,
         "), so the model is gated, private or misspelt. For access, accept its terms at ", endpoint(), "/", id_,
         request.token.empty() ? ", and set HF_TOKEN to a token of that account."
                               : " with the account that your token is of.");
  }
  if (status == 404) fail(what, " is not on the hub at ", endpoint(), ", nor is it a local path. Check the spelling.");
  if (status / 100 != 2 || (!response.failure.empty() && !request.receive)) {
    fail("Cannot get ", what, " from ", endpoint(), ": ",
         response.failure.empty() ? concat("status ", status) : response.failure,
         ". Check the connection and try again, or give a local folder.");
  }
  return response;
}

std::string Repository::list(const std::string& revision) {
  const bool known = fs::exists(listing_file(revision));
  const std::string text =
      known ? concat(std::ifstream(listing_file(revision)).rdbuf())
            : ask({.url = concat(endpoint(), "/api/models/", id_, "/revision/", revision), .token = token()}, id_).body;
  try {
    const Json answer = Json::parse(text);
    std::string commit = answer.at("sha");
    if (!is_plain_name(commit)) fail(endpoint(), " gives ", id_, " no valid commit. Check HF_ENDPOINT.");
    files_.emplace();
    for (const Json& file : answer.at("siblings")) files_->insert(file.at("rfilename").get<std::string>());
    if (!known) write_file(listing_file(commit), text);
    return commit;
  } catch (const Json::exception&) {
    fail(endpoint(), " does not answer as the Hugging Face hub does. Check HF_ENDPOINT.");
  }
}

bool Repository::has(const std::string& name) {
  if (Store::has(name)) return true;
  try {
    if (!files_) list(revision_);
  } catch (const Error& error) {
    if (!offline()) log::warn(concat("Using only the cached files of ", id_, ". ", error.what()));
    files_.emplace();
  }
  return files_->contains(name);
}

fs::path Repository::fetch(const std::string& name) {
  if (Store::has(name)) return path(name);
  const std::string url = concat(endpoint(), "/", id_, "/resolve/", revision_, "/", name);
  auto headers = ask({.url = url, .token = token(), .head_only = true}, concat(id_, "/", name)).headers;
  std::string tag = headers[headers.contains("x-linked-etag") ? "x-linked-etag" : "etag"];
  if (tag.starts_with("W/")) tag.erase(0, 2);
  std::erase(tag, '"');
  const std::string size = headers[headers.contains("x-linked-size") ? "x-linked-size" : "content-length"];
  if (!is_plain_name(tag) || size.empty()) fail(endpoint(), " gives ", name, " no ETag or size. Check HF_ENDPOINT.");

  const fs::path folder = repository_folder(id_);
  const fs::path blob = folder / "blobs" / tag;
  const fs::path lock_file = folder.parent_path() / ".locks" / folder.filename() / (tag + ".lock");
  for (const fs::path& file : {blob, lock_file, path(name)}) make_folder(file.parent_path());
  const Descriptor lock(lock_file, O_RDWR | O_CREAT);
  flock(lock.number(), LOCK_EX);
  if (!fs::exists(blob)) download(url, name, blob, std::strtoll(size.c_str(), nullptr, 10));
  if (!Store::has(name)) {
    fs::remove(path(name));  // a link whose blob had been deleted
    fs::create_symlink(blob.lexically_relative(path(name).parent_path()), path(name));
  }
  return path(name);
}

void Repository::download(const std::string& url, const std::string& name, const fs::path& blob, int64_t size) const {
  constexpr int attempts = 4;
  constexpr int mebibyte_bits = 20;
  const fs::path partial = blob.string() + ".incomplete";
  const Descriptor output(partial, O_WRONLY | O_CREAT | O_APPEND);
  if (static_cast<int64_t>(fs::file_size(partial)) > size) fs::resize_file(partial, 0);
  auto have = static_cast<int64_t>(fs::file_size(partial));
  int64_t shown = have >> mebibyte_bits;
  Progress progress("Downloading " + name + " (MiB)", shown, size >> mebibyte_bits);

  std::string failure;
  for (int attempt = 0; attempt < attempts && have < size; ++attempt) {
    bool starting = true;
    const auto receive = [&](int64_t status, std::string_view piece) {
      if (std::exchange(starting, false) && status != 206)
        fs::resize_file(partial, have = 0);  // it sends the whole file
      output.write(piece);
      for (have += std::ssize(piece); shown < have >> mebibyte_bits; ++shown) progress.advance();
    };
    failure =
        ask({.url = url, .token = token(), .from_byte = have, .receive = receive}, concat(id_, "/", name)).failure;
  }
  if (have != size) {
    fail("The download of ", id_, "/", name, " stopped at ", have, " of ", size, " bytes (", failure,
         "). Run the command again to continue it.");
  }
  output.sync();
  fs::rename(partial, blob);
}

}  // namespace gesso
