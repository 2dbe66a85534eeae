// What diffusers' scripts train: a LoRA, the whole model, a side network or new tokens.

#include <boost/algorithm/string/replace.hpp>

#include "import/diffusers.h"
#include "import/tasks.h"
#include "util/text.h"

namespace gesso::import {
namespace {

constexpr size_t most_targets = 10'000;
constexpr size_t most_tokens = 100;

void import_targets(Import& out, const Keys& args) {
  const Setting layers = args["lora_layers lora_target_modules"];
  const Setting blora = args["use_blora"];
  const Setting blocks = blora.flag() ? blora : args["lora_blocks lora_unet_blocks"];
  std::vector<std::string> targets = split(layers.text(), ",");
  if (blocks.has_value()) {
    const std::string form = out.model().value("block_form", "");
    if (form.empty()) blocks.reject("left out, since this script does not take it");
    const std::vector<std::string> names =
        split(blora.flag() ? out.rules()["blora_blocks"].get<std::string>() : blocks.text(), ", ");
    if (names.size() * targets.size() > most_targets) blocks.reject(concat("for ", most_targets, " layers at most"));
    std::vector<std::string> within;
    for (const std::string& name : names) {
      // The script drops the first word of a path, which is the network's name.
      std::string block = form;
      block.replace(block.find("{}"), 2, name.substr(name.find('.') + 1));
      for (const std::string& target : targets) within.push_back(block + target);
    }
    targets = std::move(within);
    Import::credit("adapter.targets", blocks);
    if (blora.flag()) args["lora_unet_blocks"].not_needed("use_blora takes its place");
  }
  out.set("adapter.targets", targets, layers, out.model().value("fused", ""));
}

void import_lora(Import& out, const Keys& args, const Setting& rank) {
  const Setting dora = args["use_dora"];
  out.set("adapter.name", dora.flag() ? "dora" : out.model().value("lora", "lora"), dora.flag() ? dora : rank);
  out.copy("adapter.rank", rank);
  out.copy("adapter.alpha", args["lora_alpha"].has_value() ? args["lora_alpha"] : rank);
  out.copy_if_on("adapter.dropout", args["lora_dropout"]);
  import_targets(out, args);
}

void import_side_network(Import& out, const Keys& args, const Setting& script) {
  const Setting start = args["controlnet_model_name_or_path adapter_model_name_or_path"];
  train_side_network(out, out.value("adapter.name"), script, start);
  if (start.has_value()) return args.dismiss("num_*_layers", "a ControlNet that is continued keeps its blocks");
  out.copy("adapter.blocks", args["num_double_layers"]);
  out.copy("adapter.single_blocks", args["num_single_layers"]);
}

void import_custom_diffusion(const Setting& layers) {
  if (!matches("crossattn_kv crossattn", layers.word())) layers.reject("crossattn_kv or crossattn");
  layers.word() == "crossattn" ? layers.unsupported("Gesso trains the keys and values alone, as crossattn_kv does")
                               : Import::credit("adapter.name", layers);
}

std::vector<std::string> tokens_of(const Setting& list, const char* separators) {
  std::vector<std::string> tokens = split(list.text(), separators);
  if (tokens.size() > most_tokens) list.reject(concat(most_tokens, " tokens at most"));
  return tokens;
}

void import_pivotal(Import& out, const Keys& args, const Setting& choice) {
  const Setting tokens = args["token_abstraction"];
  const Setting init = args["initializer_concept"];
  const Setting vectors = args["num_new_tokens_per_abstraction"];
  for (const std::string& token : tokens_of(tokens, ", ")) {
    // CLIP knows TOK and many other such words, and a new token must be none of its own.
    const std::string marked = token.starts_with('<') ? token : concat("<", token, ">");
    const std::string table = add_embedding(out, marked, tokens, init);
    for (const char* prompt : {"instance_prompt", "validation_prompt"}) {
      if (Json& text = args[prompt].key().value; text.is_string())
        text = boost::replace_all_copy(text.get<std::string>(), token, marked);
    }
    if (marked != token && args["caption_column"].has_value())
      out.point_out(concat("The new token is ", marked, ". Write that for ", token, " in the table's captions"));
    init.has_value() ? vectors.not_needed("initializer_concept gives the count") : out.copy(table + "vectors", vectors);
    out.copy(table + "train_share", args["train_text_encoder_ti_frac"]);
    Import::credit(table + "token", choice);
  }
  if (out.count_of("embeddings") == 0) tokens.reject("the words that stand for the new tokens, such as TOK");
  if (args["enable_t5_ti"].flag()) args["enable_t5_ti"].unsupported("Gesso teaches new tokens only to CLIP");
}

void import_modifiers(Import& out, const Setting& tokens, const Setting& inits) {
  const std::vector<std::string> starts = tokens_of(inits, "+");
  for (size_t i = 0; const std::string& token : tokens_of(tokens, "+")) {
    if (i == starts.size()) inits.reject("a word for each modifier_token, with + between");
    const std::string table = add_embedding(out, token, tokens, inits);
    out.set(table + "init", starts[i++], inits);
  }
}

}  // namespace

void import_diffusers_embeddings(Import& out, const Keys& args) {
  if (const Setting pivotal = args["train_text_encoder_ti"]; pivotal.flag()) return import_pivotal(out, args, pivotal);
  const Setting init = args["initializer_token"];
  if (const Setting tokens = args["modifier_token"]; tokens.has_value()) return import_modifiers(out, tokens, init);
  if (!out.model().contains("templates")) return init.not_needed("there is no new token");
  const Setting token = args["placeholder_token"];
  if (!token.has_value()) fail("It has no --placeholder_token, which is the new word. Add it.");
  out.copy(add_embedding(out, token.text(), token, init) + "vectors", args["num_vectors"]);
}

void import_diffusers_adapter(Import& out, const Keys& args) {
  if (out.model().contains("sets") || out.model().contains("differs")) {
    const Setting script = the_script(out);
    copy_fixed(out, script);
    if (out.model().contains("side_network")) import_side_network(out, args, script);
  }
  if (out.value("adapter.name") == "custom_diffusion") import_custom_diffusion(args["freeze_model"]);
  if (!out.value("adapter.name").is_null()) return;
  const Setting rank = args["rank lora_rank"];
  if (!out.model()["defaults"].contains("rank")) {
    if (rank.has_value()) rank.reject("left out, since this script trains the whole model");
    return out.set("adapter.name", "none", rank);
  }
  const Setting share = args["train_transformer_frac"];
  if (out.count_of("embeddings") == 0 || !share.has_value() || share.is_on()) return import_lora(out, args, rank);
  out.set("adapter.name", "frozen", share);
  args.dismiss("rank lora_*", "only the new tokens are trained");
}

}  // namespace gesso::import
