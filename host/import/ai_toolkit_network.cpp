// ai-toolkit's network, and the layers that its lists of words choose.

#include <set>

#include "import/ai_toolkit.h"
#include "import/tasks.h"
#include "util/text.h"

namespace gesso::import {
namespace {

using Words = std::vector<std::string>;

Words words_of(const Setting& list) {
  constexpr size_t most = 1000;
  if (!list.has_value()) return {};
  const Json& value = list.key().value;
  if (!value.is_array() || value.size() > most || !std::ranges::all_of(value, &Json::is_primitive))
    list.reject(concat("a list of up to ", most, " parts of layers' names"));
  Words words;
  for (const Json& word : value) words.push_back(word.is_string() ? word.get<std::string>() : to_text(word));
  return words;
}

/// ai-toolkit takes the layers whose names hold a word of one list, and none of the other. Gesso's patterns cannot
/// leave a layer out, so the words are tried on each name, and the result is written as patterns.
class Choice {
 public:
  Choice(Words only, Words ignored, const Json& model)
      : only_(std::move(only)), ignored_(std::move(ignored)), prefix_(model["prefix"]), joiner_(model["joiner"]) {}

  void add(const Json& stack) {
    const Words layers = split(stack["layers"].get<std::string>(), " \n");
    const Words paths = blocks_of(stack);
    const std::string every = stack["every"];
    std::vector<Words> by_block;
    for (const std::string& path : paths) by_block.push_back(chosen_in(path, layers));
    const auto add_patterns = [&](const std::string& block, const Words& chosen) {
      is_whole_ = is_whole_ && chosen.size() == layers.size();
      if (chosen.size() == layers.size() && stack.value("is_block", true))
        return patterns_.push_back(block.ends_with('*') ? block : block + ".*");
      for (const std::string& layer : chosen) patterns_.push_back(concat(block, ".", layer));
    };
    if (std::ranges::count(by_block, by_block[0]) == std::ssize(by_block)) return add_patterns(every, by_block[0]);
    for (size_t i = 0; i < paths.size(); ++i) {
      const std::string number = paths[i].substr(paths[i].rfind('.') + 1);
      add_patterns(stack.value("renamed", false) ? every.substr(0, every.size() - 1) + number : paths[i], by_block[i]);
    }
  }

  const Words& patterns() const { return patterns_; }
  bool is_whole() const { return is_whole_; }
  bool splits_a_matrix() const { return splits_a_matrix_; }

 private:
  static Words blocks_of(const Json& stack) {
    Words paths;
    for (const auto& [name, count] : stack["blocks"].items()) {
      for (int64_t i = 0; i < count.get<int64_t>(); ++i) paths.push_back(concat(name, ".", i));
    }
    return paths;
  }

  bool takes(const std::string& path) const {
    const std::string name = prefix_ + path;
    const std::string saved = join(split(name, "."), joiner_);
    const auto holds = [](const std::string& text, const Words& words) {
      return std::ranges::any_of(words, [&](const std::string& word) { return text.find(word) != std::string::npos; });
    };
    return !holds(name, ignored_) && (only_.empty() || holds(name, only_) || holds(saved, only_));
  }

  /// A layer is "a,b,c" if Gesso keeps those in one matrix, and "theirs=ours" if the names differ.
  Words chosen_in(const std::string& block, const Words& layers) {
    Words chosen;
    for (const std::string& layer : layers) {
      const Words sides = split(layer, "=");
      const Words parts = split(sides[0], ",");
      const auto taken =
          std::ranges::count_if(parts, [&](const auto& part) { return takes(concat(block, ".", part)); });
      splits_a_matrix_ = splits_a_matrix_ || (taken > 0 && taken < std::ssize(parts));
      if (taken > 0) chosen.push_back(sides.size() > 1 ? sides[1] : parts[0]);
    }
    return chosen;
  }

  Words only_, ignored_;
  std::string prefix_, joiner_;
  Words patterns_;
  bool is_whole_ = true, splits_a_matrix_ = false;
};

void import_targets(Import& out, const Keys& args, const Json& facts) {
  const Setting only = args["network.network_kwargs.only_if_contains"];
  const Setting ignored = args["network.network_kwargs.ignore_if_contains"];
  const Setting in_blocks = args["network.transformer_only"];
  const bool takes_all = !in_blocks.flag() && out.model().value("flows", true);
  const std::string blocks = out.model().value("targets", "default");
  out.set("adapter.targets", Json::array({takes_all ? "all" : blocks}), in_blocks);
  if (!only.has_value() && !ignored.has_value()) return;

  Choice choice(words_of(only), words_of(ignored), out.model());
  std::set<std::string> added;
  for (const Json& stack : out.rules()["stacks"]) {
    if (matches(stack["for"], facts["release"]) && added.insert(stack["every"].get<std::string>()).second)
      choice.add(stack);
  }
  const Setting& list = only.has_value() ? only : ignored;
  if (choice.patterns().empty())
    fail(list.key().label(), " leaves no linear layer in the model's blocks to train. Check the names in it.");
  out.set("adapter.targets", choice.is_whole() ? Words{blocks} : choice.patterns(), list);
  if (ignored.has_value()) Import::credit("adapter.targets", ignored);
  if (takes_all) in_blocks.unsupported("with a list of layers, only those in the blocks are trained");
  if (choice.splits_a_matrix())
    list.unsupported("Gesso keeps q, k and v (and a single block's MLP) in one matrix, and trains them together");
  if (out.value("adapter.text_encoders") == true)
    list.unsupported("it chooses the denoiser's layers alone, and all of CLIP's are trained");
}

void import_size(Import& out, const Keys& args, bool lokr) {
  constexpr int64_t highest_rank = 4096;
  if (const Setting full = args["network.lokr_full_rank"]; lokr && full.flag()) {
    out.set("adapter.rank", highest_rank, full, "at this rank both factors are whole");
    if (!out.model().value("flows", true))
      full.unsupported("it adapts the convolutions too, which Gesso's LoKr does not");
    return args.dismiss("network.rank network.linear network.*alpha network.conv", "lokr_full_rank takes its place");
  }
  if (lokr) args.dismiss("network.lokr_full_rank", "both factors have the stated rank");
  const Setting rank = args["network.rank network.linear"];
  const Setting alpha = args["network.linear_alpha network.alpha"];
  const int64_t count = std::min(rank.integer(), lokr ? highest_rank : rank.integer());
  out.set("adapter.rank", count, rank);
  if (!out.model().value("alpha_is_rank", false) && alpha.is_on()) return out.copy("adapter.alpha", alpha);
  const bool is_overruled = alpha.stated() && alpha.is_on() && alpha.number() != rank.number();
  out.set("adapter.alpha", count, alpha.stated() ? alpha : rank,
          is_overruled ? "for this model ai-toolkit trains with the rank as alpha, whatever is stated" : "");
}

/// With them, ai-toolkit takes every layer of the UNet.
void import_convolutions(Import& out, const Keys& args) {
  const Setting rank = args["network.conv"];
  if (!rank.is_on() || out.model().value("flows", true) || rank.key().fate != Fate::open) return;
  if (out.value("adapter.targets") != Json::array({"default"}))
    return rank.unsupported("with a list of layers, Gesso adapts only those of the transformer blocks");
  copy_convolutions(out, true, rank, rank, args["network.conv_alpha"]);
  if (out.value("adapter.name") == "locon") out.set("adapter.targets", Json::array({"all"}), rank);
}

}  // namespace

void import_ai_toolkit_network(Import& out, const Keys& args, const Json& facts) {
  const Setting encoders = args["train.train_text_encoder"];
  const bool has_network = !facts.value("network", Json()).is_null();
  if (out.count_of("embeddings") > 0 && (!has_network || (!encoders.flag() && !args["train.train_unet"].flag()))) {
    out.set("adapter.name", "frozen", args["embedding.trigger"]);
    return args.dismiss("network.* train.train_unet train.train_text_encoder", "only the embedding is trained");
  }
  out.set("adapter.text_encoders", trains_clip(out, encoders), encoders);
  if (!has_network) {
    out.set("adapter.name", "none", args["network"], "without a network, ai-toolkit trains all weights");
    if (matches("bf16 bfloat16", args["train.dtype"].word())) out.set("train.weights", "bf16", args["train.dtype"]);
    return;
  }
  if (facts["network"] != true || args["network"].has_value()) args["network"].reject("a table of settings");
  const Setting type = args["network.type"];
  const std::string name = matches("dora lokr", type.word()) ? type.word() : "lora";
  out.set("adapter.name", name, type);
  out.copy_path("adapter.init_from", args["network.pretrained_lora_path"]);
  import_size(out, args, name == "lokr");
  if (name == "lokr" && args["network.lokr_factor"].number() > 0)
    out.copy("adapter.factor", args["network.lokr_factor"]);
  args.dismiss("network.lokr_*", name == "lokr" ? "the two factors are as equal as they can be" : "it is no LoKr");
  name == "lokr" ? args.dismiss("network.dropout", "ai-toolkit's LoKr has no dropout either")
                 : out.copy_if_on("adapter.dropout", args["network.dropout"]);
  if (name == "lora") {
    out.copy_if_on("adapter.rank_dropout", args["network.network_kwargs.rank_dropout"]);
    out.copy_if_on("adapter.module_dropout", args["network.network_kwargs.module_dropout"]);
  }
  args.dismiss("model.*_if_contains", "ai-toolkit reads it only without a network");
  import_targets(out, args, facts);
  import_convolutions(out, args);
}

}  // namespace gesso::import
