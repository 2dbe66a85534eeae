#include "import/tasks.h"

#include "hub/repository.h"
#include "import/reading.h"
#include "util/text.h"

namespace gesso::import {
namespace {

constexpr size_t most_texts = 1000;

/// Gesso reads these from the disk alone. Without `file`, it is the whole repository.
void copy_from_hub(Import& out, const std::string& key, const Setting& from, const std::string& repository,
                   const std::string& file) {
  const std::string folder = fs::path(repository).filename();
  out.set(key, file.empty() ? folder : concat(folder, "/", file), from);
  out.point_out(concat(key, " is on the hub. Beside this config, run: hf download ", repository,
                       file.empty() ? "" : " ", file, " --local-dir ", folder));
}

}  // namespace

Setting the_script(Import& out) { return out.defaults("").with("", {{"the script", true}}).own()[0]; }

void copy_fixed(Import& out, const Setting& from) {
  const Json fixed = dotted(out.model().value("sets", Json::object()));
  for (const auto& [key, value] : fixed.items()) out.set(key, value, from, out.model().value("remark", ""));
  if (out.model().contains("differs")) from.unsupported(out.model()["differs"]);
}

std::vector<std::string> texts_of(const Setting& list) {
  const Json& value = list.key().value;
  if (value.size() > most_texts) list.reject(concat("a list of up to ", most_texts, " entries"));
  std::vector<std::string> texts;
  for (const Json& entry : value.is_array() ? value : Json::array({value})) {
    SourceKey one{.name = list.key().label(), .value = entry};
    if (Setting(one).has_value()) texts.push_back(Setting(one).text());
  }
  return texts;
}

void add_inputs(Import& out, const std::string& data, const Setting& folders) {
  const std::string key = data + "inputs";
  Json inputs = out.value(key);
  for (const std::string& folder : texts_of(folders)) inputs.push_back(out.path_for(key, folder));
  if (folders.has_value() && !inputs.is_null()) out.set(key, inputs, folders);
}

std::string sample_image(Import& out, const std::string& written) {
  if (!matches("http://* https://*", written)) return out.path_for("An image in sample.prompts", written);
  std::string name = fs::path(written.substr(0, written.find_first_of("?#"))).filename();
  if (name.empty()) name = "IMAGE";
  out.point_out(concat("An image in sample.prompts is on the web. Save it beside this config, as ", name));
  return name;
}

void add_sample_images(Import& out, Json& prompt, const Setting& images) {
  for (const std::string& image : texts_of(images)) {
    prompt["images"].push_back(sample_image(out, image));
    Import::credit("sample.prompts", images);
  }
}

void copy_helper(Import& out, const Setting& from, const std::string& written, const std::string& file) {
  const std::string key = "adapter.helper";
  std::string path = portable_path(written);
  if (!matches("*.safetensors *.sft", path)) path += "/" + (file.empty() ? "pytorch_lora_weights.safetensors" : file);
  const std::vector<std::string> parts = split(path, "/");
  const std::string repository = parts.size() == 3 ? concat(parts[0], "/", parts[1]) : "";
  if (is_hub_id(repository) && path.starts_with(repository) && !out.find(parts[0]))
    return copy_from_hub(out, key, from, repository, parts[2]);
  out.set(key, out.path_for(key, path), from);
}

void train_side_network(Import& out, const std::string& kind, const Setting& choice, const Setting& start) {
  out.set("adapter.name", kind, choice);
  out.amend_model("inputs", "required");
  if (is_hub_id(start.text()) && !out.find(*fs::path(start.text()).begin()))
    return copy_from_hub(out, "adapter.init_from", start, start.text(), "");
  if (start.has_value()) return out.copy_path("adapter.init_from", start);
  const Json shape = out.model().value("controlnet", Json::object());
  for (const auto& [name, count] : shape.items()) out.set("adapter." + name, count, choice);
}

void copy_convolutions(Import& out, bool adapted, const Setting& choice, const Setting& rank, const Setting& alpha) {
  const std::string kind = out.value("adapter.name");
  if (!adapted) {
    if (kind == "loha") out.set("adapter.conv_rank", 0, choice);
    return;
  }
  if (!matches("lora loha", kind))
    return choice.unsupported("Gesso adapts 3x3 convolutions with a LoCon or a LoHa, but not with a DoRA or a LoKr");
  if (kind == "lora") out.set("adapter.name", "locon", choice);
  if (rank.is_on()) out.set("adapter.conv_rank", rank.integer(), rank);
  if (alpha.is_on()) out.set("adapter.conv_alpha", alpha.number(), alpha);
}

std::string add_embedding(Import& out, const std::string& token, const Setting& from, const Setting& init) {
  if (!out.model().value("has_clip", true)) {
    fail("It trains an embedding (", from.key().label(), "). Gesso teaches new tokens only to CLIP, which ",
         out.model()["name"].get<std::string>(), " does not have.");
  }
  const std::string table = out.add_table("embeddings");
  out.set(table + "token", token, from);
  if (init.has_value()) out.set(table + "init", init.text(), init, out.rules().value("on_init", ""));
  return table;
}

void set_embedding_rates(Import& out, double rate, const Setting& from) {
  for (int64_t i = 0; i < out.count_of("embeddings"); ++i) out.set(concat("embeddings.", i, ".lr"), rate, from);
}

void caption_by_templates(Import& out, const std::string& data, bool is_style, const Setting& from) {
  const std::string token = out.value("embeddings.0.token");
  std::vector<std::string> lines;
  for (const char* start : {"a picture", "an image", "a detailed picture", "a close view", "a wide view"})
    lines.push_back(concat(start, is_style ? " in the style of " : " of ", token));
  out.set(data + "captions.extension", "none", from);
  out.set(data + "captions.table", "none", from);
  out.set(data + "captions.lines", "alternatives", from);
  out.set(data + "captions.fallback", join(lines, "\n"), from, "these are fewer phrases than the trainer's own");
}

}  // namespace gesso::import
