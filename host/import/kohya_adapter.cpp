// kohya's networks.

#include "import/kohya.h"
#include "import/tasks.h"

namespace gesso::import {
namespace {

/// Returns whether it is one of LyCORIS's.
bool import_kind(Import& out, const Setting& module, const Keys& network) {
  const Setting algorithm = network["algo"].has_value() ? network["algo"] : module;
  const bool lycoris = matches("lycoris* locon", module.word());
  const bool lokr = matches("*lokr", algorithm.word());
  const bool loha = matches("*loha", algorithm.word());
  const bool dora = !lokr && !loha && lycoris && network["dora_wd"].flag();
  const char* low_rank = dora ? "dora" : "lora";
  out.set("adapter.name", lokr ? "lokr" : (loha ? "loha" : low_rank), module);
  Import::credit("adapter.name", algorithm);
  if (dora) Import::credit("adapter.name", network["dora_wd"]);
  if (!lokr && !loha && algorithm.has_value() && !matches(out.rules()["loras"], algorithm.word()))
    algorithm.unsupported("Gesso has LoRA, LoCon, DoRA, LoHa and LoKr, and trains a LoRA in its place");
  if (lokr && network["factor"].number() > 0) out.copy("adapter.factor", network["factor"]);
  network["factor"].not_needed("only a LoKr has a factor, and -1 is Gesso's auto");
  return lycoris;
}

void import_size(Import& out, const Keys& args) {
  const Setting weights = args["network_weights lora_network_weights"];
  out.copy_path("adapter.init_from", weights);
  if (weights.has_value() && args["dim_from_weights"].flag()) {
    Import::credit("adapter.init_from", args["dim_from_weights"]);
    return args.dismiss("network_dim network_alpha", "dim_from_weights takes it from the file");
  }
  const Setting rank = args["network_dim"];
  const bool lokr = out.value("adapter.name") == "lokr";
  out.set("adapter.rank", lokr ? std::min<int64_t>(rank.integer(), 4096) : rank.integer(), rank);
  const Setting alpha = args["network_alpha"];
  out.set("adapter.alpha", alpha.is_on() ? Json(alpha.number()) : out.value("adapter.rank"), alpha);
}

void import_regularisers(Import& out, const Keys& args, const Keys& network, bool lycoris) {
  if (!matches("lokr loha", out.value("adapter.name"))) out.copy_if_on("adapter.dropout", args["network_dropout"]);
  if (out.value("adapter.name") != "lora") return;
  out.copy_if_on("adapter.max_norm", args["scale_weight_norms"]);
  out.copy_if_on("adapter.module_dropout", network["module_dropout"]);
  const Setting ranks = network["rank_dropout"];
  out.copy_if_on("adapter.rank_dropout", ranks);
  if (lycoris && ranks.is_on()) ranks.unsupported("Gesso drops ranks as sd-scripts does, where LyCORIS drops outputs");
}

void import_blocks(Import& out, const KohyaJob& job, const Keys& network) {
  const Json choices = out.model().value("train_blocks", Json::object());
  const Setting blocks = network["train_blocks"];
  if (const Setting split = job.args["split_mode"]; job.from_gui && split.flag() && !choices.empty()) {
    out.set("adapter.targets", Json::array({choices["single"]}), split,
            "with it the GUI trains only the single blocks");
    return blocks.not_needed("split_mode takes its place");
  }
  choices.contains(blocks.word()) ? out.set("adapter.targets", Json::array({choices[blocks.word()]}), blocks)
                                  : blocks.not_needed("all blocks are trained");
}

/// sd-scripts adapts them if conv_dim is given, and LyCORIS unless that is 0 or its preset leaves them out.
void import_convolutions(Import& out, const KohyaJob& job, const Setting& module, const Keys& network, bool lycoris) {
  if (out.model().contains("shift")) return network.dismiss("conv_*", "this model has no convolutions");
  const bool is_passed = !job.from_gui || matches(out.rules()["gui_convolutions"], module.word());
  if (!is_passed) job.args.dismiss("conv_*", "not used by this LoRA_type");
  const Setting rank = network["conv_dim"];
  const bool is_read = rank.has_value() && (is_passed || !rank.key().scope.empty());
  const Setting preset = network["preset LyCORIS_preset"];
  const bool in_preset = !lycoris || !preset.has_value() || preset.word() == "full";
  if (!in_preset) network.dismiss("conv_dim conv_alpha", "the preset is reported itself");
  const Setting usual = lycoris ? job.args["network_alpha"] : out.defaults("network_defaults")["conv_alpha"];
  const Setting alpha = network["conv_alpha"].has_value() || (lycoris && !is_read) ? network["conv_alpha"] : usual;
  copy_convolutions(out, in_preset && (is_read ? rank.is_on() : lycoris), is_read ? rank : module, rank, alpha);
}

void import_inversion(Import& out, const Keys& args) {
  const Setting token = args["token_string"];
  if (!token.has_value()) fail("It is for textual inversion, but has no token_string, which is the new word. Add it.");
  out.set("adapter.name", "frozen", token);
  const std::string table = add_embedding(out, token.text(), token, args["init_word"]);
  out.copy(table + "vectors", args["num_vectors_per_token"]);
}

void import_controlnet(Import& out, const Keys& args) {
  const Setting start = args["controlnet_model_name_or_path"];
  const Setting choice = the_script(out);
  if (!out.model().contains("controlnet"))
    fail("It trains a ControlNet for ", out.model()["name"].get<std::string>(), ", which sd-scripts does not.");
  train_side_network(out, "controlnet", choice, start);
  if (out.model().contains("controlnet_differs")) choice.unsupported(out.model()["controlnet_differs"]);
  if (const Setting rate = args["control_net_lr"]; rate.has_value()) {
    rate.number() == args["learning_rate"].number()
        ? rate.not_needed("it is the same as learning_rate")
        : rate.unsupported("Gesso trains the new layers at learning_rate, as it does the copied ones");
  }
}

void import_whole_model(Import& out, const Keys& args) {
  const Setting module = args["network_module"];
  out.set("adapter.name", "none", module.has_value() ? out.defaults("")["adapter"] : module);
  if (args["full_bf16"].flag()) out.set("train.weights", "bf16", args["full_bf16"]);
}

}  // namespace

Keys import_kohya_adapter(Import& out, const KohyaJob& job) {
  const Keys& args = job.args;
  if (job.method == KohyaJob::inversion) import_inversion(out, args);
  if (job.method == KohyaJob::controlnet) import_controlnet(out, args);
  if (job.method == KohyaJob::whole_model) import_whole_model(out, args);
  if (job.method != KohyaJob::adapter) {
    args.dismiss("network_* unet_lr text_encoder_lr scale_weight_norms dim_from_weights train_blocks loraplus_*",
                 "only the scripts that train an adapter read it");
    return out.defaults("");
  }
  const Setting module = args["network_module LoRA_type"];
  // The GUI has a field for each of network_args.
  Keys network = inner_keys(job.from_gui ? args : out.defaults(""), args["network_args"], "adapter");
  const bool lycoris = import_kind(out, module, network);
  import_size(out, args);
  import_regularisers(out, args, network, lycoris);
  import_blocks(out, job, network);
  import_convolutions(out, job, module, network, lycoris);
  if (!job.from_gui) return network;
  const std::string why = "not used by this LoRA_type";
  if (!lycoris) args.dismiss("dora_wd train_norm use_cp use_scalar rescaled decompose_both rank_dropout_scale", why);
  if (!lycoris) args.dismiss("LyCORIS_preset use_tucker", why);
  if (!args["train_lora_ggpo"].flag()) args.dismiss("ggpo_*", "train_lora_ggpo is off");
  return network;
}

}  // namespace gesso::import
