#include "hub/destination.h"

#include <algorithm>

#include "hub/account.h"
#include "hub/exchange.h"
#include "hub/lfs.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr const char* json_type = "application/json";
constexpr int64_t sample_size = 512;
/// Such a file travels inside the commit, and so through memory. The hub's own limit is a tenth of this.
constexpr int64_t largest_outside_lfs = int64_t{100} << 20;

/// The hub's rule for an owner's name, and for a repository's.
bool is_valid_name(std::string_view name) {
  const auto in_word = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  const auto allowed = [&](char letter) { return in_word(letter) || letter == '-' || letter == '.'; };
  return !name.empty() && name.size() <= 96 && in_word(name.front()) && in_word(name.back()) &&
         std::ranges::all_of(name, allowed) && name.find("--") == std::string::npos &&
         name.find("..") == std::string::npos;
}

/// Empty, or with a final slash.
std::string plain_folder(const std::string& folder) {
  std::string plain;
  for (const std::string& part : split(folder, "/")) {
    const auto is_odd = [](unsigned char letter) { return letter < ' ' || letter == '\\'; };
    if (part == ".." || part == ".git" || part == ".cache" || std::ranges::any_of(part, is_odd)) {
      fail("output.hub.folder is ", to_text(folder), ", but a folder on the hub has no \"..\", \".git\", \".cache\", ",
           "backslash or control character in it. Write one such as \"loras/cat\".");
    }
    if (part != ".") plain += part + "/";
  }
  return plain;
}

[[noreturn]] void fail_on_answer() {
  fail(hub_endpoint(), " does not answer as the Hugging Face hub does. Check HF_ENDPOINT.");
}

}  // namespace

bool is_repository_id(std::string_view id) {
  const size_t slash = id.find('/');
  return slash != std::string::npos && is_valid_name(id.substr(0, slash)) && is_valid_name(id.substr(slash + 1)) &&
         !id.ends_with(".git");
}

Destination::Destination(std::string id, const std::string& folder, bool is_private)
    : id_(std::move(id)), folder_(plain_folder(folder)), address_(id_), is_private_(is_private) {
  if (!is_repository_id(id_)) {
    const bool is_token = id_.starts_with("hf_") && id_.find('/') == std::string::npos;
    fail("output.hub.repo is ", is_token ? "perhaps a token" : to_text(id_).substr(0, 200),
         ", but should be owner/name, as in \"me/cat-lora\". Each has up to 96 letters, digits and \"_\", with \"-\" ",
         "or \".\" between them, and no \"--\", \"..\" or final \".git\".");
  }
  if (hub_is_offline())
    fail("output.hub.repo is ", id_, ", but HF_HUB_OFFLINE is set. Unset that, or pass --unset output.hub.repo.");
  if (hub_token().empty()) {
    fail("output.hub.repo is ", id_, ", but there is no token. Set HF_TOKEN to one with write access, ",
         "or run `hf auth login`, or pass --unset output.hub.repo.");
  }
}

bool Destination::check() try {
  const auto get = [&](const char* path, const std::string& what) {
    const HttpResponse response =
        exchange_with_hub({.url = concat(hub_endpoint(), "/api/models/", address_, path), .token = hub_token()}, what);
    return response.status == 404 ? std::nullopt : std::optional(require_accepted(response, what));
  };
  const auto found = get("", concat("look up ", id_, " at ", hub_endpoint()));
  if (!found) return false;
  const Json info = json_of(*found);
  if (is_private_ && !info.at("private").get<bool>()) {
    throw HubRefusal(concat(id_, " is public, and output.hub.private is true. Make it private at ", hub_endpoint(), "/",
                            id_, "/settings, choose another output.hub.repo, or set output.hub.private = false."));
  }
  if (const std::string spelt = info.value("id", ""); is_repository_id(spelt)) address_ = spelt;
  get("/auth-check/write", "write to " + id_);  // a mirror may lack this
  return true;
} catch (const Json::exception&) {
  fail_on_answer();
}

void Destination::create() {
  if (check()) return;
  const size_t slash = id_.find('/');
  const Json wanted{{"name", id_.substr(slash + 1)},
                    {"organization", id_.substr(0, slash)},
                    {"visibility", is_private_ ? "private" : "public"},
                    {"private", is_private_}};  // as older servers take it
  const std::string what = concat("create ", id_, " at ", hub_endpoint());
  const HttpResponse response = exchange_with_hub(
      {.url = hub_endpoint() + "/api/repos/create", .token = hub_token(), .body = to_text(wanted)}, what);
  if (response.status != 409) require_accepted(response, what);  // another run may have made it just now
  address_ = id_;
  if (!check())
    throw HubRefusal(concat(id_, " exists, but the token cannot see it. Set HF_TOKEN to one with write access to it."));
}

std::string Destination::upload(const std::deque<Outgoing>& files) const {
  Json asked = Json::array();
  for (const Outgoing& file : files)
    asked.push_back({{"path", file.name()}, {"sample", file.base64(sample_size)}, {"size", file.size()}});
  const Json modes = json_of(post_to_hub(concat(hub_endpoint(), "/api/models/", address_, "/preupload/main"),
                                         to_text({{"files", asked}}), json_type, "push to " + id_))
                         .at("files");
  std::string lines;
  for (const Outgoing& file : files) {
    const auto mode = std::ranges::find_if(modes, [&](const Json& one) { return one.at("path") == file.name(); });
    if (mode == modes.end()) fail("The hub does not take the name ", file.name(), ". Check output.name.");
    if (mode->value("shouldIgnore", false)) fail("The .gitignore of ", id_, " excludes ", file.name(), ". Edit it.");
    const bool in_lfs = mode->at("uploadMode") == "lfs" && file.size() > 0;
    const std::string hash = file.hash(/*by_git=*/!in_lfs);
    if (mode->value("oid", Json()) == hash) continue;
    Json value{{"path", file.name()}};
    if (in_lfs) {
      store_in_lfs(address_, file, hash);
      value.update({{"algo", "sha256"}, {"oid", hash}, {"size", file.size()}});
    } else {
      if (file.size() > largest_outside_lfs) fail_on_answer();
      value.update({{"content", file.base64(file.size())}, {"encoding", "base64"}});
    }
    lines += to_text({{"key", in_lfs ? "lfsFile" : "file"}, {"value", value}}) + "\n";
  }
  return lines;
}

bool Destination::push(const std::deque<Outgoing>& files, const std::string& summary) try {
  create();
  const std::string lines = upload(files);
  if (lines.empty()) return false;
  if (is_private_) check();  // it may have been made public during the upload
  const Json header{{"key", "header"}, {"value", {{"summary", summary}, {"description", ""}}}};
  const Json answer =
      json_of(post_to_hub(concat(hub_endpoint(), "/api/models/", address_, "/commit/main"),
                          concat(to_text(header), "\n", lines), "application/x-ndjson", "commit to " + id_));
  if (!answer.contains("commitOid")) fail_on_answer();
  return true;
} catch (const Json::exception&) {
  fail_on_answer();
}

}  // namespace gesso
