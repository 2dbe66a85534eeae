// ai-toolkit's job file: which job it is, its model and its saves.

#include "import/ai_toolkit.h"

#include <boost/algorithm/string/replace.hpp>

#include "hub/repository.h"
#include "import/reading.h"
#include "import/tasks.h"
#include "util/text.h"

namespace gesso::import {
namespace {

/// The process alone is what its log shows.
bool is_process(const Json& settings) {
  return settings.is_object() && settings.contains("type") && has_any(settings, "model.name_or_path");
}

/// Removes a key, and gives its value.
Json take(Json& table, const std::string& key) {
  if (!table.is_object() || !table.contains(key)) return {};
  Json value = std::move(table[key]);
  table.erase(key);
  return value;
}

/// The same for a list or table whose entries become keys of their own. An empty one stays.
Json take_entries(Json& process, const std::string& table, const std::string& key) {
  if (!table.empty() && !process.contains(table)) return {};
  Json& parent = table.empty() ? process : process[table];
  return parent.is_object() && !parent.value(key, Json()).empty() ? take(parent, key) : Json();
}

std::string text_of(const Json& table, const std::string& name) {
  SourceKey key{.name = name, .value = table.value(name, Json())};
  return Setting(key).has_value() ? Setting(key).text() : "";
}

/// ai-toolkit puts the job's name in the place of [name] throughout the file.
Json with_name(const Json& job) {
  constexpr size_t longest = 255;
  const std::string name = text_of(dotted(job), "config.name");
  if (name.empty()) return job;
  if (name.size() > longest)
    fail("config.name has ", name.size(), " bytes, but a file name has ", longest, " at most.");
  const std::string quoted = to_text(name);
  return Json::parse(boost::replace_all_copy(to_text(job), "[name]", quoted.substr(1, quoted.size() - 2)));
}

/// The process's keys, and those that the rules' signs and refusals add to them.
Json facts_of(const Import& out, const Json& process) {
  if (!process.is_object()) fail("Each entry of config.process should be a table of settings.");
  Json facts = dotted(process);
  for (const auto& [name, value] : process.items()) {
    if (value.is_object()) facts[name] = true;
  }
  std::string arch = text_of(facts, "model.arch");
  for (const Json& pair : out.rules()["architectures"]) {
    SourceKey flag{.name = pair[0], .value = facts.value(pair[0].get<std::string>(), Json())};
    if (arch.empty() && (flag.name.empty() || Setting(flag).flag())) arch = pair[1];
  }
  facts["arch"] = arch.substr(0, arch.find(':'));
  const std::vector<std::string> folders = split(portable_path(text_of(facts, "model.name_or_path")), "/");
  facts["model_name"] = folders.empty() ? "" : folders.back();
  facts["release"] = concat(text_of(facts, "arch"), "/", text_of(facts, "model_name"));
  return facts;
}

void apply_refusal(const Import& out, const Json& rule, SourceKey key) {
  const Setting setting(key);
  if (!setting.is_on() || matches(rule.value("except", ""), setting.text())) return;
  std::string kind = rule.value("otherwise", "");
  const Json kinds = rule.value("kinds", Json::object());
  for (const auto& [words, patterns] : kinds.items()) kind = matches(patterns, setting.text()) ? words : kind;
  if (kind.empty()) return;
  fail("It is for ", kind, " (", rule.value("called", key.label()),
       key.value.is_boolean() ? " is set" : concat(" is ", setting.text().substr(0, 200)), "). ",
       out.rules()["limits"][rule.value("limit", "methods")].get<std::string>());
}

void import_quantizing(Import& out, const Keys& args) {
  const Setting quantize = args["model.quantize"];
  if (!quantize.flag() || matches(out.model().value("ignores", ""), "model.quantize")) return;
  if (out.value("adapter.name") == "none") return quantize.unsupported("weights that are trained are not quantised");
  const Setting type = args["model.qtype"];
  const std::string word = type.word().substr(0, type.word().find('|'));
  const std::string format = matches("*float8*", word) ? "fp8" : (matches("*[5-8]", word) ? "int8" : "nf4");
  out.set("memory.quantize", format, type);
  Import::credit("memory.quantize", quantize);
  if (word != type.word()) type.unsupported("Gesso uses " + format + ", without an adapter that recovers accuracy");
  if (!matches("*float8* int8 qint8", word)) type.unsupported("Gesso has int8, fp8 and NF4, and uses " + format);
}

void import_model(Import& out, const Keys& args) {
  out.copy_path("model.path", args["model.name_or_path"]);
  copy_fixed(out, args["model.arch"]);
  out.copy("model.max_tokens", args[out.model().value("tokens", "max_length")]);
  if (const Setting vae = args["model.vae_path"]; is_hub_id(vae.text()) && !out.find(vae.text())) {
    vae.unsupported("Gesso uses the model's own VAE; for another, download it and set model.vae");
  } else {
    out.copy_path("model.vae", vae);
  }
  const Setting v = args["model.is_v_pred"];
  const Setting scheduler = args["train.noise_scheduler"];
  const std::string name = out.model()["name"];
  if (out.model().value("flows", true)) {
    if (v.flag()) fail("model.is_v_pred is true, but ", name, " predicts a flow. Remove it.");
    return;
  }
  if (scheduler.word() == "flowmatch")
    fail("train.noise_scheduler is flowmatch, which retrains ", name, " as a flow. Gesso does not. Set it to ddpm.");
  if (v.has_value()) out.set("model.prediction", v.flag() ? "v" : "epsilon", v);
}

void import_embedding(Import& out, const Keys& args) {
  const Setting token = args["embedding.trigger"];
  const Setting init = args["embedding.init_words"];
  const std::string table = add_embedding(out, token.text(), token, init);
  out.copy(table + "vectors", args["embedding.tokens"]);
  if (const Setting word = args["trigger_word"]; word.has_value())
    word.text() == token.text() ? word.not_needed("it is the embedding's") : word.unsupported(one_trigger);
}

void import_hub(Import& out, const Keys& args) {
  const Setting push = args["save.push_to_hub"];
  const Setting repo = args["save.hf_repo_id"];
  const Setting hidden = args["save.hf_private"];
  if (!push.flag()) return args.dismiss("save.hf_*", "push_to_hub is off");
  if (!is_hub_id(repo.text())) {
    push.unsupported("nothing is pushed until output.hub.repo names a repository, as owner/name");
    return args.dismiss("save.hf_*", "nothing is pushed");
  }
  out.set("output.hub.repo", repo.text(), repo, "Gesso pushes each export, where ai-toolkit pushes at the end");
  Import::credit("output.hub.repo", push);
  if (hidden.stated()) return out.copy("output.hub.private", hidden);
  hidden.unsupported("Gesso publishes nothing unasked; for a public repository, set output.hub.private = false");
}

void import_saves(Import& out, const Keys& args) {
  const Setting name = args["name config.name"];
  const Setting folder = args["training_folder"];
  out.copy("output.name", name);
  if (!name.has_value()) folder.not_needed("the job has no name, so its run folder is under runs");
  if (name.has_value() && folder.has_value()) {
    out.copy_path("output.dir", folder);
    out.set("output.dir", (fs::path(out.value("output.dir").get<std::string>()) / name.text()).string(), folder);
    Import::credit("output.dir", name);
  }
  const Setting every = args["save.save_every"];
  out.set("output.save_every", ai_toolkit_updates(args, every), every);
  const Setting keep = args["save.max_step_saves_to_keep"];
  out.set("output.keep_exports", keep.integer() > 0 ? Json(keep.integer()) : Json("all"), keep);
  if (keep.integer() > 0) out.copy("output.keep", keep);
  copy_float_type(out, "output.dtype", args["save.dtype"]);
  const Setting format = args["save.save_format"];
  if (out.value("adapter.name") == "none" && out.model().value("single_file", false))
    out.set("output.single_file", format.word() == "safetensors", format);
  import_hub(out, args);
}

}  // namespace

void refuse_for_ai_toolkit(const Import& out, const Json& facts, const std::string& scope) {
  for (const Json& rule : out.rules()[scope.empty() ? "refusals" : "dataset_refusals"]) {
    for (const auto& [name, value] : facts.items()) {
      if (!matches(rule["keys"], name) || out.model().contains(rule.value("unless", ""))) continue;
      for (const Json& entry : value.is_array() ? value : Json::array({value}))
        apply_refusal(out, rule, {.scope = scope, .name = name, .value = entry});
    }
  }
}

void settle_ai_toolkit(const Import& out, const Keys& keys) {
  const Json neutral = dotted(out.rules()["neutral"]);
  for (const Setting& setting : keys.own()) {
    const SourceKey& key = setting.key();
    if (key.fate == Fate::open && setting.has_value() && !setting.is_on() && neutral.contains(key.name) &&
        !matches(out.model().value("ignores", ""), key.name)) {
      const Json& usual = neutral[key.name];
      setting.unsupported("Gesso works as if it were " +
                          (usual.is_string() ? usual.get<std::string>() : to_text(usual)));
    }
    if (key.fate == Fate::carried && to_text(key.value).find("${") != std::string::npos)
      setting.unsupported("Gesso takes nothing from the environment; write the variable's value in its place");
  }
}

Setting common_trigger(const Import& out, const Keys& args) {
  return args[out.count_of("embeddings") > 0 ? "embedding.trigger" : "trigger_word"];
}

std::string with_trigger_word(const Setting& text, const Setting& trigger) {
  constexpr size_t longest = 1000;
  const std::string word = trigger.has_value() ? trigger.text() : "";
  if (word.size() > longest) trigger.reject(concat("a word or phrase of ", longest, " bytes at most"));
  return boost::replace_all_copy(boost::replace_all_copy(text.text(), "[name]", "[trigger]"), "[trigger]", word);
}

bool is_ai_toolkit(const Input& input) {
  const Json& settings = input.settings;
  return is_process(settings) || (settings.is_object() && (has_any(settings, "config.process") ||
                                                           (settings.contains("job") && settings.contains("config"))));
}

void import_ai_toolkit(Import& out, const Input& input) {
  Json job = is_process(input.settings) ? Json{{"config", {{"process", Json::array({input.settings})}}}}
                                        : with_name(input.settings);
  refuse_for_ai_toolkit(out, {{"job", job.value("job", Json())}});
  const Json processes = job.contains("config") ? take(job["config"], "process") : Json();
  if (!processes.is_array() || processes.empty())
    fail("config.process should be a list with one process in it. Check how its lines are indented.");
  Json process = processes[0];
  const Json facts = facts_of(out, process);
  if (text_of(facts, "type").empty()) fail("Its process has no type, such as sd_trainer. Add that.");
  refuse_for_ai_toolkit(out, {{"type", facts["type"]}});
  if (processes.size() > 1)
    fail("It has ", processes.size(), " processes, and a config is one run. Save each in a file of its own.");
  if (text_of(facts, "model.name_or_path").empty())
    fail("Its process has no model.name_or_path. Check how its lines are indented.");
  refuse_for_ai_toolkit(out, facts);

  const Json datasets = take_entries(process, "", "datasets");
  const Json samples = take_entries(process, "sample", "samples");
  const Json optimizer_params = take_entries(process, "train", "optimizer_params");
  Json stated = dotted(process);
  // ai-toolkit reads nothing else at the top, where people keep the tables that they give anchors.
  Json unread = Json::object();
  const Json outer = dotted(job);
  for (const auto& [name, value] : outer.items())
    (matches("job config config.* meta meta.*", name) && !stated.contains(name) ? stated : unread)[name] = value;
  out.defaults("").with("top.", unread).dismiss_own("*", "ai-toolkit reads it only through an alias");

  const Keys args = out.defaults_for_model(facts).with("", stated);
  import_model(out, args);
  if (facts.value("embedding", Json()) == true) import_embedding(out, args);
  import_ai_toolkit_network(out, args, facts);
  if (const Setting helper = args["model.assistant_lora_path"]; helper.has_value())
    copy_helper(out, helper, helper.text());
  import_quantizing(out, args);
  import_ai_toolkit_training(out, args, optimizer_params);
  import_ai_toolkit_datasets(out, args, datasets);
  import_ai_toolkit_samples(out, args, samples);
  import_saves(out, args);
  copy_wandb(out, args["logging.use_wandb"], args["logging.project_name"], "ai-toolkit");
  settle_ai_toolkit(out, args);
}

}  // namespace gesso::import
