#include "import/command.h"

#include "util/text.h"

namespace gesso::import {

Json model_of_script(const Json& rules, const std::string& script) {
  for (const Json& model : rules["models"]) {
    if (matches(model.value("signs", ""), "script=" + script)) return model;
  }
  return nullptr;
}

Json with_full_names(const Json& flags, const std::string& names) {
  const std::vector<std::string> known = split(names, " \n");
  Json full = Json::object();
  for (const auto& flag : flags.items()) {
    std::vector<std::string> meant;
    for (const std::string& name : known) {
      if (!flag.key().empty() && name.starts_with(flag.key())) meant.push_back(name);
    }
    if (meant.size() > 1 && std::ranges::count(meant, flag.key()) == 0)
      fail("--", flag.key(), " could be any of --", join_some(meant, 6, ", --"), ". Write it in full.");
    full[meant.size() == 1 ? meant[0] : flag.key()] = flag.value();
  }
  return full;
}

Json without_sections(Import& out, const Json& config) {
  if (!config.is_null() && !config.is_object()) fail("Its config file should be a table of settings.");
  Json flat = Json::object();
  const auto add = [&](const std::string& section, const std::string& name, const Json& value) {
    if (!flat.contains(name)) return void(flat[name] = value);
    if (flat[name] != value)
      fail(name, " is set in two sections, to different values. Remove the one that is not meant.");
    out.defaults("").with(section + ".", {{name, value}}).dismiss_own("*", "another section says the same");
  };
  for (const auto& entry : config.items()) {
    if (entry.value().is_object()) {
      for (const auto& inner : entry.value().items()) add(entry.key(), inner.key(), inner.value());
    } else {
      add("top", entry.key(), entry.value());
    }
  }
  return flat;
}

void import_launch(Import& out, const Keys& args, const Json& launcher) {
  const Keys launch = out.defaults("").with("accelerate.", launcher);
  const Setting own = args["mixed_precision"];
  const Setting shared = launch["mixed_precision"];
  const Setting precision = own.stated() || !shared.stated() ? own : shared;
  copy_float_type(out, "train.precision", precision);
  if (!precision.stated()) precision.settle(Fate::carried, "change it if `accelerate config` chose another");
  if (own.stated()) shared.not_needed("the script's own takes its place");

  const Setting ranks = launch["num_processes nproc_per_node nproc-per-node"];
  if (ranks.has_value() && !matches("auto gpu cpu", ranks.word())) {
    out.copy("distributed.nproc", ranks);
    launch.dismiss("multi_gpu", "Gesso starts its processes itself");
  } else if (const Setting all = ranks.has_value() ? ranks : launch["multi_gpu"]; all.is_on()) {
    all.unsupported("Gesso uses one GPU until distributed.nproc gives their number");
  }
  if (const Setting file = launch["config_file"]; file.has_value())
    file.unsupported("accelerate's config is not read; check train.precision and distributed.nproc");
  launch.dismiss("num_cpu_threads_per_process main_process_port master_port standalone gpu_ids",
                 "Gesso starts its processes itself");
  launch.dismiss("dynamo_*", "Gesso has its own kernels, and tries each before use");
  for (const Setting& machines : {launch["num_machines"], launch["nnodes"]}) {
    !machines.has_value() || machines.word() == "1"
        ? machines.not_needed("one machine is the default")
        : machines.unsupported("start the other machines with torchrun or srun");
  }
}

}  // namespace gesso::import
