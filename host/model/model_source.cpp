#include "model/model_source.h"

#include <gesso/error.h>
#include <gesso/scope.h>

#include "files/safetensors.h"
#include "hub/repository.h"
#include "model/tekken.h"

namespace gesso {
namespace {

/// The first three each hold a vocabulary.
constexpr std::array tokenizer_names{
    "tokenizer.json",          "vocab.json",           "spiece.model",        "merges.txt",
    "tokenizer_config.json",   "added_tokens.json",    "chat_template.jinja", "preprocessor_config.json",
    "special_tokens_map.json", "processor_config.json"};

bool has_vocabulary(Store& store, const fs::path& folder) {
  return std::any_of(tokenizer_names.begin(), tokenizer_names.begin() + 3,
                     [&](const char* name) { return store.has(folder / name); });
}

fs::path fetch_tokenizer(Store& store, const fs::path& folder) {
  for (const char* name : tokenizer_names) {
    if (store.has(folder / name)) store.fetch(folder / name);
  }
  return store.path(folder);
}

/// `places` are "owner/name" or "owner/name/folder".
fs::path tokenizer_from_hub(const std::vector<std::string>& places) {
  const auto split = [](const std::string& place) {
    const size_t end = place.find('/', place.find('/') + 1);
    return std::pair(place.substr(0, end), end == std::string::npos ? "" : place.substr(end + 1));
  };
  const auto is_cached = [&](const std::string& place) {
    Store snapshot(Repository::cached(split(place).first));
    return has_vocabulary(snapshot, split(place).second);
  };
  const auto [id, folder] = split(*std::find_if(places.begin(), places.end() - 1, is_cached));
  try {
    Repository repository(id);
    return fetch_tokenizer(repository, folder);
  } catch (const Error& error) {
    fail("A single file holds no tokenizer. ", error.what(),
         " Or set model.tokenizers to a diffusers folder of this family; ", "only its tokenizer folders are needed.");
  }
}

/// ComfyUI's Mistral files hold their tokenizer, as a tensor of bytes, and llama.cpp's in their header.
std::optional<fs::path> tokenizer_within(const std::vector<fs::path>& files) {
  if (files.empty()) return std::nullopt;
  for (const auto& [name, tensor] : open_stored(read_headers(files))) {
    if (name.ends_with("tekken_model")) return tekken_folder(bytes_of(tensor.value()), files[0]);
  }
  const MappedFile first(files[0]);
  return is_gguf(first.bytes()) ? tekken_folder(parse_gguf(first.bytes(), files[0]), files[0]) : std::nullopt;
}

}  // namespace

ModelSource::ModelSource(const std::string& location, fs::path tokenizers)
    : location_(location), tokenizers_folder_(std::move(tokenizers)) {
  if (is_hub_id(location)) {
    store_ = std::make_shared<Repository>(location);
  } else if (fs::is_directory(location)) {
    store_ = std::make_shared<Store>(location);
  } else {
    single_file_ = read_headers({location});
  }
}

bool ModelSource::has(const std::string& name) const {
  return described_.contains(name) || (store_ && store_->has(name));
}

ConfigFile ModelSource::config(const std::string& name) const {
  if (described_.contains(name))
    return {concat("The ", name, " that the weights of ", location_, " imply"), described_.at(name)};
  if (!store_) fail(location_, " is a single file, which this family cannot read. Check model.family.");
  read_.insert(name);
  return ConfigFile(store_->fetch(name));
}

StoredTensors read_part_header(const fs::path& path) {
  if (!fs::is_directory(path)) return read_headers({path});
  Store folder(path);
  return read_headers(find_weight_files(folder, "", [](const std::string&) { return true; }).paths);
}

std::function<fs::path()> ModelSource::tokenizer(const std::string& folder, const std::vector<std::string>& on_hub) {
  const std::string encoder = "text_encoder" + folder.substr(std::min(folder.find('_'), folder.size()));
  const auto files = is_located(encoder) ? located_.at(encoder).files : std::vector<fs::path>();
  return tokenizers_[folder] = [folder, on_hub, files, chosen = tokenizers_folder_, store = store_] {
    if (chosen.empty() && store && (files.empty() || has_vocabulary(*store, folder)))
      return fetch_tokenizer(*store, folder);
    if (chosen.empty()) {
      const auto own = tokenizer_within(files);
      return own ? *own : (store ? store->path(folder) : tokenizer_from_hub(on_hub));
    }
    if (!fs::is_directory(chosen / folder)) {
      if (store && on_hub.empty()) return fetch_tokenizer(*store, folder);  // one that is only passed on to exports
      fail("model.tokenizers (", chosen.string(), ") has no folder ", folder,
           ". Set it to the folder that holds the tokenizer folders.");
    }
    return chosen / folder;
  };
}

void ModelSource::assume_identity(const std::string& folder, const std::string& layer, int64_t features) {
  identities_[folder] = {layer, features};
}

std::map<std::string, std::string> ModelSource::variants() const {
  std::map<std::string, std::string> chosen;
  for (const auto& [folder, wish] : wishes_) {
    if (wish.kept) chosen[folder] = *wish.kept;
  }
  return chosen;
}

StoredTensors ModelSource::in_folder(const NetworkSpec& network, bool whole) const {
  if (!store_) fail("The family does not say where ", network.folder, " is in ", location_, ". Check model.family.");
  const auto wanted = [&](const std::string& name) { return whole || !network.known_name || network.known_name(name); };
  VariantWish& wish = wishes_[network.folder];
  const WeightFiles files = find_weight_files(*store_, network.folder, wanted, wish);
  wish.kept = files.variant;
  return read_headers(files.paths);
}

StoredTensors ModelSource::weights(const NetworkSpec& network, bool whole) const {
  StoredTensors stored = is_located(network.folder) ? located_.at(network.folder) : in_folder(network, whole);
  if (const auto assumed = identities_.find(network.folder); assumed != identities_.end()) {
    const auto& [layer, features] = assumed->second;
    if (!stored.has_under(layer)) add_identity(stored, layer + ".weight", features);
  }
  return stored;
}

bool ModelSource::is_local(const std::string& folder) const { return is_located(folder) || !is_hub_id(location_); }

std::map<std::string, std::string> ModelSource::configs() const {
  std::map<std::string, std::string> contents = described_;
  for (const std::string& name : read_) contents.emplace(name, MappedFile(store_->path(name)).bytes());
  if (store_ && store_->has("model_index.json"))
    contents.emplace("model_index.json", MappedFile(store_->fetch("model_index.json")).bytes());
  return contents;
}

std::map<std::string, fs::path> ModelSource::tokenizer_files() const {
  std::map<std::string, fs::path> files;
  for (const auto& [folder, find] : tokenizers_) {
    const fs::path local = find();
    for (const char* name : tokenizer_names) {
      if (fs::exists(local / name)) files[concat(folder, "/", name)] = local / name;
    }
  }
  return files;
}

}  // namespace gesso
