#include "hub/lfs.h"

#include <algorithm>

#include "hub/account.h"
#include "hub/exchange.h"

namespace gesso {
namespace {

constexpr const char* lfs_type = "application/vnd.git-lfs+json";

/// A mirror passes on the addresses that the hub gave it.
std::string address_of(const Json& action) {
  constexpr std::string_view usual = "https://huggingface.co/";
  const std::string url = action.at("href");
  return url.starts_with(usual) ? hub_endpoint() + url.substr(usual.size() - 1) : url;
}

/// The address is signed, so it needs no token.
HttpResponse put(const std::string& url, const Outgoing& file, int64_t start, int64_t size) {
  const std::string what = "push " + file.name();
  const auto send = [&](int64_t offset, char* bytes, int64_t count) { file.send(start + offset, bytes, count); };
  return require_accepted(exchange_with_hub({.url = url, .send = send, .send_size = size}, what), what);
}

/// The action's "header" has the size of a part, and each part's address under its number.
void put_in_parts(const Json& action, const Outgoing& file, const std::string& sha256) {
  const Json& header = action.at("header");
  const Json& stated = header.at("chunk_size");
  const int64_t part_size =
      stated.is_string() ? std::strtoll(stated.get<std::string>().c_str(), nullptr, 10) : stated.get<int64_t>();
  std::map<int64_t, std::string> urls;
  for (const auto& [key, url] : header.items()) {
    if (!key.empty() && key.find_first_not_of("0123456789") == std::string::npos)
      urls[std::strtoll(key.c_str(), nullptr, 10)] = url.get<std::string>();
  }
  if (part_size <= 0 || std::ssize(urls) != (file.size() - 1) / part_size + 1)
    fail("The hub's parts do not add up to the size of ", file.name(), ".");

  Json parts = Json::array();
  for (int64_t start = 0; const auto& [number, url] : urls) {
    const int64_t size = std::min(part_size, file.size() - start);
    const std::string tag = put(url, file, start, size).headers["etag"];
    if (tag.empty()) fail("The hub's storage gave no ETag for part ", number, " of ", file.name(), ".");
    parts.push_back({{"partNumber", parts.size() + 1}, {"etag", tag}});
    start += size;
  }
  const std::string what = "join the parts of " + file.name();
  const HttpRequest completion{
      .url = address_of(action), .body = to_text({{"oid", sha256}, {"parts", parts}}), .content_type = lfs_type};
  require_accepted(exchange_with_hub(completion, what), what);
}

}  // namespace

// Each file is asked for on its own, since the addresses expire while others are sent.
void store_in_lfs(const std::string& id, const Outgoing& file, const std::string& sha256) {
  const Json object{{"oid", sha256}, {"size", file.size()}};
  const Json batch{{"operation", "upload"},
                   {"transfers", Json::array({"basic", "multipart"})},
                   {"objects", Json::array({object})},
                   {"hash_algo", "sha256"},
                   {"ref", {{"name", "main"}}}};
  const std::string what = "push " + file.name();
  const Json answer = json_of(post_to_hub(concat(hub_endpoint(), "/", id, ".git/info/lfs/objects/batch"),
                                          to_text(batch), lfs_type, what))
                          .at("objects")
                          .at(0);
  if (answer.contains("error")) {
    const Json& error = answer["error"];
    require_accepted(
        {.status = std::max(error.value("code", 0), 400), .headers = {{"x-error-message", error.value("message", "")}}},
        what);
  }
  const Json actions = answer.value("actions", Json());
  if (!actions.contains("upload")) return;
  const Json& upload = actions["upload"];
  if (upload.value("header", Json()).contains("chunk_size")) {
    put_in_parts(upload, file, sha256);
  } else {
    put(address_of(upload), file, 0, file.size());
  }
  if (!actions.value("verify", Json()).is_null())
    post_to_hub(address_of(actions["verify"]), to_text(object), "application/json", "verify " + file.name());
}

}  // namespace gesso
