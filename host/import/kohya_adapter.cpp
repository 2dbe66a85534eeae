// kohya's networks.

#include "import/kohya.h"

namespace gesso::import {
namespace {

/// Returns whether it is one of LyCORIS's.
bool import_kind(Import& out, const Setting& module, const Keys& network) {
  const Setting algorithm = network["algo"].has_value() ? network["algo"] : module;
  const bool lycoris = matches("lycoris* locon", module.word());
  const bool lokr = matches("*lokr", algorithm.word());
  const bool dora = !lokr && lycoris && network["dora_wd"].flag();
  out.set("adapter.name", lokr ? "lokr" : (dora ? "dora" : "lora"), module);
  Import::credit("adapter.name", algorithm);
  if (dora) Import::credit("adapter.name", network["dora_wd"]);
  if (!lokr && algorithm.has_value() && !matches(out.rules()["loras"], algorithm.word()))
    algorithm.unsupported("Gesso has LoRA, DoRA and LoKr, and trains a LoRA in its place");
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
  if (out.value("adapter.name") != "lokr") out.copy_if_on("adapter.dropout", args["network_dropout"]);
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

}  // namespace

void import_kohya_adapter(Import& out, const KohyaJob& job) {
  const Keys& args = job.args;
  if (!job.adapts) {
    const Setting module = args["network_module"];
    out.set("adapter.name", "none", module.has_value() ? out.defaults("")["adapter"] : module);
    if (args["full_bf16"].flag()) out.set("train.weights", "bf16", args["full_bf16"]);
    return args.dismiss("network_* unet_lr text_encoder_lr scale_weight_norms dim_from_weights train_blocks",
                        "the script that trains a whole model does not read it");
  }
  const Setting module = args["network_module LoRA_type"];
  // The GUI has a field for each of network_args.
  const Keys network = inner_keys(job.from_gui ? args : out.defaults(""), args["network_args"], "adapter");
  const bool lycoris = import_kind(out, module, network);
  import_size(out, args);
  import_regularisers(out, args, network, lycoris);
  import_blocks(out, job, network);
  if (!job.from_gui) return;
  const std::string why = "not used by this LoRA_type";
  if (!matches("*lycoris* *locon* kohya?lo[hk]* kohya?dylora", module.word())) args.dismiss("conv_*", why);
  if (!lycoris) args.dismiss("dora_wd train_norm use_cp use_scalar rescaled decompose_both rank_dropout_scale", why);
  if (!lycoris) args.dismiss("LyCORIS_preset use_tucker", why);
  if (!args["train_lora_ggpo"].flag()) args.dismiss("ggpo_*", "train_lora_ggpo is off");
}

}  // namespace gesso::import
