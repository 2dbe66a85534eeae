#include <gesso/error.h>
#include <gesso/model_files.h>
#include <gesso/runtime/parse_json.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>

namespace gesso {

using nlohmann::json;

struct ConfigFile::State {
  std::string file;
  json object;
};

namespace {

/// Far above any real width or depth, and small enough that a product of two does not overflow.
constexpr int64_t largest_size = int64_t{1} << 24;

bool is_size(const json& value) { return value.is_number_integer() && value > 0 && value <= largest_size; }

/// Each layer is declared and traced, which takes time and memory. Real models have under a hundred.
constexpr int64_t most_layers = 512;

/// By the names that model configs give such counts, so that it holds for any family.
bool counts_layers(std::string_view key) {
  const auto ends = [&](const char* end) { return key.ends_with(end); };
  return std::ranges::any_of(std::array{"layers", "blocks", "depth", "depths", "layers_per_block", "n_layer"}, ends);
}

void check_count(const ConfigFile& config, const std::string& key, const json& value) {
  const bool may_be_index = !key.starts_with("n") && !key.ends_with("depth");
  if (counts_layers(key) && (value > most_layers || (value < 0 && !may_be_index)))
    config.reject(key, concat("a count from 0 to ", most_layers));
}

}  // namespace

ConfigFile::ConfigFile(const std::filesystem::path& file) : ConfigFile(file.string(), read_model_file(file)) {}

ConfigFile::ConfigFile(const std::string& name, const std::string& json) {
  nlohmann::json object;
  try {
    object = parse_json<nlohmann::json>(json, name);
  } catch (const nlohmann::json::exception& error) {
    fail(name, " is not valid JSON (", error.what(), "). Download it again.");
  }
  if (!object.is_object()) fail(name, " should hold a JSON object. Download it again.");
  state_ = std::make_shared<const State>(State{.file = name, .object = std::move(object)});
}

bool ConfigFile::has(const std::string& key) const {
  return state_->object.contains(key) && !state_->object[key].is_null();
}

void ConfigFile::reject(const std::string& key, const std::string& expected) const {
  fail(state_->file, ": \"", key, "\" is ", has(key) ? state_->object[key].dump().substr(0, 200) : "missing",
       ", but Gesso needs ", expected, ". Check that the file is the one published with this model.");
}

void ConfigFile::require(const std::string& key, int64_t value, int64_t needed, const std::string& other) const {
  if (value != needed) reject(key, concat(needed, " to match ", other));
}

std::string ConfigFile::dump(const std::string& changes) const {
  json object = state_->object;
  object.update(parse_json<json>(changes, state_->file));
  return object.dump(2) + "\n";
}

bool ConfigFile::flag(const std::string& key, bool fallback) const {
  if (!has(key)) return fallback;
  if (!state_->object[key].is_boolean()) reject(key, "true or false");
  return state_->object[key];
}

double ConfigFile::number(const std::string& key, std::optional<double> fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!has(key) || !state_->object[key].is_number()) reject(key, "a number");
  return state_->object[key];
}

int64_t ConfigFile::integer(const std::string& key, std::optional<int64_t> fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!has(key) || !state_->object[key].is_number_integer()) reject(key, "a whole number");
  check_count(*this, key, state_->object[key]);
  return state_->object[key];
}

int64_t ConfigFile::size(const std::string& key, std::optional<int64_t> fallback) const {
  const int64_t value = integer(key, fallback);
  if (!is_size(value)) reject(key, concat("a number from 1 to ", largest_size));
  return value;
}

std::vector<int64_t> ConfigFile::sizes(const std::string& key, const std::vector<int64_t>& fallback) const {
  if (!has(key) && !fallback.empty()) return fallback;
  const json list = state_->object.value(key, json());
  if (!list.is_array() || list.empty() || !std::ranges::all_of(list, is_size)) {
    reject(key, "a list of positive whole numbers");
  }
  if (std::ssize(list) > most_layers) reject(key, concat("at most ", most_layers, " numbers"));
  for (const json& value : list) check_count(*this, key, value);
  return list;
}

std::vector<double> ConfigFile::numbers(const std::string& key, const std::vector<double>& fallback) const {
  if (!has(key)) return fallback;
  const json& list = state_->object[key];
  if (!list.is_array() || !std::ranges::all_of(list, &json::is_number)) reject(key, "a list of numbers");
  return list.get<std::vector<double>>();
}

std::string ConfigFile::text(const std::string& key, const std::optional<std::string>& fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!has(key) || !state_->object[key].is_string()) reject(key, "text");
  return state_->object[key];
}

std::vector<std::string> ConfigFile::texts(const std::string& key) const {
  if (!has(key)) return {};
  const json& list = state_->object[key];
  if (!list.is_array() || !std::ranges::all_of(list, &json::is_string)) reject(key, "a list of texts");
  return list;
}

std::vector<std::vector<int64_t>> ConfigFile::integer_rows(const std::string& key) const {
  std::vector<std::vector<int64_t>> rows;
  if (!has(key)) return rows;
  // Iterating over a JSON number visits that number.
  for (const json& row : state_->object[key]) {
    rows.emplace_back();
    for (const json& value : row) {
      if (!is_size(value) && value != 0) reject(key, "whole numbers");
      check_count(*this, key, value);
      rows.back().push_back(value);
    }
  }
  return rows;
}

ConfigFile ConfigFile::section(const std::string& key) const {
  if (has(key) && !state_->object[key].is_object()) reject(key, "an object");
  return ConfigFile(std::make_shared<const State>(
      State{.file = state_->file, .object = has(key) ? state_->object[key] : json::object()}));
}

}  // namespace gesso
