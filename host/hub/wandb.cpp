#include "hub/wandb.h"

#include <curl/curl.h>

#include <algorithm>
#include <cmath>
#include <memory>

#include "hub/base64.h"
#include "hub/hash.h"
#include "hub/http.h"
#include "util/system.h"
#include "util/text.h"

namespace gesso::wandb {
namespace {

constexpr int64_t seconds_for_one = 60;

constexpr const char* resume_status = R"(query RunResumeStatus($project: String, $entity: String, $name: String!) {
  model(name: $project, entityName: $entity) {
    bucket(name: $name, missingOk: true) { id summaryMetrics historyLineCount historyTail }
  }
})";

constexpr const char* upsert_bucket = R"(mutation UpsertBucket($id: String, $name: String, $project: String,
    $entity: String, $groupName: String, $displayName: String, $config: JSONString, $program: String) {
  upsertBucket(input: {id: $id, name: $name, modelName: $project, entityName: $entity, groupName: $groupName,
      displayName: $displayName, config: $config, jobProgram: $program}) {
    bucket { id name project { name entity { name } } }
  }
})";

constexpr const char* create_files = R"(mutation CreateRunFiles($entity: String!, $project: String!, $run: String!,
    $files: [String!]!) {
  createRunFiles(input: {entityName: $entity, projectName: $project, runName: $run, files: $files}) {
    uploadHeaders
    files { name uploadUrl }
  }
})";

std::string base_url() {
  const std::string url = variable("WANDB_BASE_URL", "https://api.wandb.ai");
  return url.substr(0, url.find_last_not_of('/') + 1);
}

std::string key() { return std::string(trim(variable("WANDB_API_KEY"))); }

std::string authorization() { return "Authorization: Basic " + to_base64("api:" + key()); }

std::string url_encoded(const std::string& text) {
  const std::unique_ptr<char, decltype(&curl_free)> encoded(curl_easy_escape(nullptr, text.c_str(), 0), &curl_free);
  return encoded ? encoded.get() : "";
}

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

/// Null if the answer has another shape.
Json found_at(const Json& answer, const char* place) {
  const Json::json_pointer pointer(place);
  return answer.contains(pointer) ? answer[pointer] : Json();
}

std::string text_at(const Json& answer, const char* place) {
  const Json value = found_at(answer, place);
  return value.is_string() ? value.get<std::string>() : "";
}

double number_at(const Json& answer, const char* place, double fallback) {
  const Json value = found_at(answer, place);
  return value.is_number() ? value.get<double>() : fallback;
}

/// The server's own words, on one line.
std::string reason_in(const Json& answer) {
  constexpr size_t longest = 300;
  std::string reason = without_secrets(text_at(answer, "/errors/0/message")).substr(0, longest);
  std::ranges::replace_if(reason, [](unsigned char letter) { return letter < ' '; }, ' ');
  return reason.empty() ? "" : ": " + reason;
}

Json exchange(HttpRequest request) {
  request.most_seconds = seconds_for_one;
  const HttpResponse response = http(request);
  if (!response.failure.empty()) fail(response.failure);
  Json answer = parse_json_or_null(response.body);
  const int64_t status = response.status;
  if (status / 100 == 2) return answer;
  const std::string message = concat("status ", status, reason_in(answer));
  if (status >= 500 || status == 408 || status == 429) fail(message);
  throw Refusal(message);
}

Json post(const std::string& path, const Json& request) {
  return exchange({.url = base_url() + path, .body = to_text(request), .headers = {authorization()}});
}

Json ask(const char* operation, const char* query, const Json& variables) {
  const Json answer = post("/graphql", {{"query", query}, {"variables", variables}, {"operationName", operation}});
  if (!found_at(answer, "/errors").empty()) throw Refusal(concat(operation, " was refused", reason_in(answer)));
  return found_at(answer, "/data");
}

/// The page shows nested tables as dotted keys.
std::string config_text(const Json& settings) {
  Json config = Json::object();
  for (const auto& [table, values] : settings.items()) config[table]["value"] = values;
  return to_text(config);
}

}  // namespace

std::string obstacle(const std::string& project) {
  constexpr size_t longest_name = 128;
  const std::string mode = variable("WANDB_MODE");
  if (mode == "disabled" || mode == "offline" || mode == "dryrun") return "WANDB_MODE is " + mode;
  if (project.size() > longest_name || project.find_first_of("/\\#?%:") != std::string::npos) {
    return concat("a project's name has at most ", longest_name, " characters, and none of / \\ # ? % :, but it is ",
                  to_text(project), ". A team goes into WANDB_ENTITY");
  }
  return key().empty() ? "WANDB_API_KEY is not set. Set it to the key from https://wandb.ai/authorize" : "";
}

Run::Run(std::string project, std::string id, const std::string& name, const Json& settings)
    : entity_(variable("WANDB_ENTITY")), project_(std::move(project)), id_(std::move(id)) {
  read_earlier_part();
  const Json answer = ask("UpsertBucket", upsert_bucket,
                          {{"id", or_null(storage_id_)},
                           {"name", id_},
                           {"project", project_},
                           {"entity", or_null(entity_)},
                           {"groupName", or_null(variable("WANDB_RUN_GROUP"))},
                           {"displayName", variable("WANDB_NAME", name)},
                           {"config", config_text(settings)},
                           {"program", "gesso"}});
  project_ = text_at(answer, "/upsertBucket/bucket/project/name");
  entity_ = text_at(answer, "/upsertBucket/bucket/project/entity/name");
  if (project_.empty() || entity_.empty()) throw Refusal("its answer names no run");
}

// The summary and the rows are texts that hold JSON, and so is the list of those rows.
void Run::read_earlier_part() {
  const Json answer =
      ask("RunResumeStatus", resume_status, {{"project", project_}, {"entity", or_null(entity_)}, {"name", id_}});
  const Json bucket = found_at(answer, "/model/bucket");
  storage_id_ = text_at(bucket, "/id");
  lines_ = std::llround(number_at(bucket, "/historyLineCount", 0));
  if (const Json summary = parse_json_or_null(text_at(bucket, "/summaryMetrics")); summary.is_object())
    summary_ = summary;
  const Json tail = parse_json_or_null(text_at(bucket, "/historyTail"));
  const Json last = tail.is_array() && !tail.empty() ? parse_json_or_null(text_at(tail.back(), "")) : summary_;
  last_step_ = lines_ > 0 ? std::llround(number_at(last, "/_step", -1)) : -1;
  earlier_seconds_ = number_at(last, "/_runtime", 0);
}

std::string Run::page() const {
  std::string site = base_url();
  if (const size_t api = site.find("://api."); api != std::string::npos)
    site.replace(api, 7, site.find("://api.wandb.") == api ? "://" : "://app.");
  return without_secrets(concat(site, "/", url_encoded(entity_), "/", url_encoded(project_), "/runs/", id_));
}

Json Run::upload_png(const std::string& key, int64_t step, std::string_view bytes, const Json& picture) {
  HubHash hash(/*by_git=*/false, std::ssize(bytes));
  hash.add(bytes);
  const std::string sha256 = hash.hex();
  const std::string path = concat("media/images/", key, "_", step, "_", sha256.substr(0, 20), ".png");
  const Json answer = ask("CreateRunFiles", create_files,
                          {{"entity", entity_}, {"project", project_}, {"run", id_}, {"files", Json::array({path})}});

  HttpRequest request{.url = text_at(answer, "/createRunFiles/files/0/uploadUrl"),
                      .send = [&](int64_t offset, char* piece, int64_t count) { bytes.copy(piece, count, offset); },
                      .send_size = std::ssize(bytes)};
  if (request.url.empty()) throw Refusal("its answer names no place for an image");
  for (const Json& header : found_at(answer, "/createRunFiles/uploadHeaders")) {
    if (const std::string line = text_at(header, ""); line.find_first_of("\r\n") == std::string::npos)
      request.headers.push_back(line);
  }
  if (request.url.starts_with('/')) {  // a server that keeps its files itself; any other never sees the key
    request.url.insert(0, base_url());
    request.headers.push_back(authorization());
  }
  exchange(std::move(request));
  uploaded_.push_back(path);
  return {{"_type", "image-file"},
          {"path", path},
          {"format", "png"},
          {"sha256", sha256},
          {"size", bytes.size()},
          {"width", found_at(picture, "/width")},
          {"height", found_at(picture, "/height")},
          {"caption", text_at(picture, "/prompt")}};
}

// Lines go to an offset, so those whose answer was lost are written over, and not added twice.
void Run::append(std::vector<Json> rows) {
  Json request = Json::object();
  if (!rows.empty()) {
    Json& history = request["files"]["wandb-history.jsonl"] = {{"offset", lines_}, {"content", Json::array()}};
    for (Json& row : rows) {
      row["_runtime"] = earlier_seconds_ + row.value("_runtime", 0.0);
      history["content"].push_back(to_text(row));
      summary_.update(row);
    }
    summary_["_wandb"] = {{"runtime", rows.back()["_runtime"]}};
    request["files"]["wandb-summary.json"] = {{"offset", 0}, {"content", Json::array({to_text(summary_)})}};
  }
  if (!uploaded_.empty()) request["uploaded"] = uploaded_;
  stream(request);
  uploaded_.clear();
  lines_ += std::ssize(rows);
  if (!rows.empty()) last_step_ = rows.back()["_step"];
}

void Run::finish(int exit_status) const { stream({{"complete", true}, {"exitcode", exit_status}}); }

void Run::stream(const Json& request) const {
  post(concat("/files/", url_encoded(entity_), "/", url_encoded(project_), "/", id_, "/file_stream"), request);
}

}  // namespace gesso::wandb
