#include "config/config.h"

#include <gesso/log.h>
#include <gesso/optimizer.h>

#include "config/components.h"
#include "config/schema.h"

namespace gesso {
namespace {

/// The value, unless it is unset or "auto".
template <class T>
std::optional<T> given(const Options& options, const std::string& name) {
  const T* value = options.find<T>(name);
  if (value == nullptr || Value(*value) == Value("auto")) return std::nullopt;
  return *value;
}

std::optional<Interval> interval(const Options& options, const std::string& name) {
  if (const auto updates = given<int64_t>(options, name)) return Interval{.count = *updates};
  return parse_interval(given<std::string>(options, name).value_or(""));
}

/// The values that are set, with those of `order` first.
Json settings_of(const Options& options, const std::vector<Option>& order) {
  Json settings = Json::object();
  const auto add = [&](const std::string& name) {
    if (const Json value = to_json(options.values().at(name)); !value.is_null()) settings[name] = value;
  };
  for (const Option& option : order) add(option.name);
  for (const auto& [name, value] : options.values()) add(name);
  return settings;
}

Prompt prompt_from(const Options& options) {
  return {.text = options.find<std::string>("prompt") != nullptr ? options.get<std::string>("prompt") : "",
          .negative = given<std::string>(options, "negative"),
          .size = parse_size(options.get<std::string>("size")),
          .seed = options.get<int64_t>("seed"),
          .steps = given<int64_t>(options, "steps"),
          .guidance = given<double>(options, "guidance"),
          .sampler = given<std::string>(options, "sampler")};
}

/// Reads one table after another into a `Config`.
class Reader {
 public:
  Reader(const Document& document, Catalog& catalog, Need need)
      : root_{.document = document, .key = "", .values = document.root()}, catalog_(catalog), need_(need) {}

  Config read() && {
    read_root();
    read_adapter();
    read_data();
    read_train();
    read_rates();
    read_small_tables();
    read_output();
    read_sample();
    config_.family = choose_family(root_.child("model"), catalog_);
    config_.model = keep("model", config_.family.options).get<std::string>("path");
    config_.tokenizers = given<std::string>(config_.family.options, "tokenizers").value_or("");
    return std::move(config_);
  }

 private:
  Options check(const std::string& table) const { return root_.child(table).check(host_options(table)); }

  const Options& keep(const std::string& table, const Options& options) {
    config_.settings[table] = settings_of(options, host_options(table));
    return options;
  }

  void read_root() {
    const Value version =
        root_.value({.name = "version", .type = OptionType::integer, .fallback = config_version, .min = 1});
    if (std::get<int64_t>(version) > config_version) {
      root_.reject("version", "This config has version ", std::get<int64_t>(version),
                   ", but this Gesso reads up to version ", config_version, ". Upgrade Gesso.");
    }
    config_.settings["version"] = config_version;
    std::vector<std::string> known{"version"};
    for (const TableSchema& table : host_schema()) config_.settings[known.emplace_back(table.name)] = Json::object();
    root_.allow_only(known);
  }

  void read_adapter() {
    const Table table = root_.child("adapter");
    Options options = check("adapter");
    const auto name = options.get<std::string>("name");
    config_.train_text_encoders = options.get<bool>("text_encoders");
    if (name != "none") {
      const auto rank = options.get<int64_t>("rank");
      config_.adapter = {.name = name,
                         .rank = rank,
                         .alpha = given<double>(options, "alpha").value_or(rank),
                         .factor = given<int64_t>(options, "factor"),
                         .targets = options.get<std::vector<std::string>>("targets"),
                         .init_from = given<std::string>(options, "init_from").value_or("")};
      if (config_.adapter->targets.empty())
        table.reject("targets", "adapter.targets is empty, so nothing would be trained. Remove it.");
    } else if (table.values.contains("init_from")) {
      table.reject("init_from", "adapter.init_from is set, but adapter.name is \"none\". Keep one.");
    }
    // These are passed over, so that trying another kind is a matter of one word.
    for (const std::string key : {"rank", "alpha", "targets", "factor"}) {
      if (key == "factor" ? name == "lokr" : name != "none") continue;
      if (table.values.contains(key))
        log::warn(concat("adapter.", key, " is not used, because adapter.name is \"", name, "\"."));
      options.set(key, {});
    }
    keep("adapter", options);
  }

  void read_data() {
    const Json list = root_.values.value("data", Json::array());
    if (!list.is_array() || !std::ranges::all_of(list, &Json::is_object) || (list.empty() && need_ == Need::training)) {
      root_.reject("data", "Training needs a dataset. Add [[data]], and under it path = \"the folder of pictures\".");
    }
    config_.settings["data"] = Json::array();
    for (const Json& entry : list) {
      const Table table{.document = root_.document, .key = concat("data.", config_.data.size()), .values = entry};
      const Options options = table.check(host_options("data"));
      if (!entry.contains("path"))
        table.reject("path", table.path("path"), " is missing. Set it to the folder of pictures.");
      config_.data.push_back({.path = options.get<std::string>("path"),
                              .resolution = given<int64_t>(options, "resolution"),
                              .repeats = options.get<int64_t>("repeats"),
                              .upscale = options.get<bool>("upscale")});
      config_.settings["data"].push_back(settings_of(options, host_options("data")));
    }
  }

  void read_train() {
    const Table table = root_.child("train");
    Options options = check("train");
    table.allow_one_of("epochs", "steps");
    table.allow_one_of("accumulation", "global_batch");
    const auto epochs = given<int64_t>(options, "epochs");
    const auto steps = given<int64_t>(options, "steps");
    if (!epochs && !steps && need_ == Need::training) {
      table.reject("steps", "The run has no length. Under [train], set either steps or epochs.");
    }
    const auto batch_size = options.get<int64_t>("batch_size");
    const auto global_batch = given<int64_t>(options, "global_batch");
    const int64_t accumulation = given<int64_t>(options, "accumulation").value_or(1);
    if (!global_batch) options.set("accumulation", accumulation);
    if (global_batch && *global_batch < batch_size) {
      table.reject("global_batch", "train.global_batch (", *global_batch, ") is less than train.batch_size (",
                   batch_size, "), but an update is at least one pass. Lower batch_size or raise global_batch.");
    }
    config_.train = {.length = {.count = epochs.value_or(steps.value_or(0)), .in_epochs = epochs.has_value()},
                     .batch_size = batch_size,
                     .global_batch = global_batch.value_or(batch_size * accumulation),
                     .seed = options.get<int64_t>("seed"),
                     .device = options.get<std::string>("device"),
                     .precision = given<std::string>(options, "precision"),
                     .max_grad_norm = options.get<double>("max_grad_norm")};
    keep("train", options);
  }

  void read_rates() {
    config_.optimizer = choose_optimizer(root_.child("optimizer"), catalog_);
    config_.scheduler = choose_scheduler(root_.child("scheduler"), catalog_);
    Options& optimizer = config_.optimizer.options;
    optimizer.set("lr", given<double>(optimizer, "lr").value_or(config_.optimizer.component->default_rate()));
    const Options& scheduler = keep("scheduler", config_.scheduler.options);
    config_.rates = {
        .peak = keep("optimizer", optimizer).get<double>("lr"),
        .final = scheduler.get<double>("final_lr"),
        .text_encoder_peak = given<double>(optimizer, "text_encoder_lr").value_or(optimizer.get<double>("lr")),
        .warmup_steps = given<int64_t>(scheduler, "warmup_steps"),
        .warmup_share = given<double>(scheduler, "warmup_share")};

    if (given<double>(optimizer, "text_encoder_lr") && !config_.train_text_encoders) {
      root_.child("optimizer")
          .reject("text_encoder_lr",
                  "optimizer.text_encoder_lr is set, but adapter.text_encoders is not. Set both, or neither.");
    }
    const Table merged{.document = root_.document, .key = "scheduler", .values = config_.settings["scheduler"]};
    merged.allow_one_of("warmup_steps", "warmup_share");
    if (config_.rates.final > config_.rates.peak) {
      merged.reject("final_lr", "scheduler.final_lr (", config_.rates.final, ") is above optimizer.lr (",
                    config_.rates.peak, "). It is a rate, not a share of one; lower it.");
    }
  }

  void read_small_tables() {
    const Options objective = check("objective");
    config_.objective = {.timesteps = given<std::string>(keep("objective", objective), "timesteps"),
                         .shift = given<double>(objective, "shift"),
                         .guidance = given<double>(objective, "guidance")};

    config_.strategy = choose_strategy(root_.child("compile"), catalog_);
    keep("compile", config_.strategy.options);

    const Options memory = check("memory");
    config_.memory = {.budget = parse_bytes(keep("memory", memory).get<std::string>("budget")),
                      .recompute = given<std::string>(memory, "recompute")};

    Options cache = check("cache");
    config_.cache_dir = given<std::string>(cache, "dir").value_or(user_cache_folder() / "encoded");
    cache.set("dir", config_.cache_dir.string());
    keep("cache", cache);
  }

  void read_output() {
    Options options = check("output");
    const auto dir = given<std::string>(options, "dir");
    const fs::path namesake = dir ? fs::path(*dir) : (config_.data.empty() ? fs::path("run") : config_.data[0].path);
    const std::string name = given<std::string>(options, "name").value_or(namesake.filename());
    if (name.empty() || name.find('/') != std::string::npos || name == "..") {
      root_.child("output").reject("name", "output.name is \"", name,
                                   "\", but should be a file name. Put folders in output.dir.");
    }
    options.set("name", name);
    options.set("dir", dir.value_or(root_.document.folder() / "runs" / name));
    if (!interval(options, "export_every")) options.set("export_every", options.values().at("save_every"));

    const auto checkpoints = options.get<int64_t>("keep");
    const bool all_exports = config_.adapter || given<std::string>(options, "keep_exports") == "all";
    config_.output = {.dir = options.get<std::string>("dir"),
                      .name = name,
                      .save_every = interval(options, "save_every").value_or(Interval()),
                      .export_every = interval(options, "export_every").value_or(Interval()),
                      .keep = checkpoints,
                      .keep_exports = given<int64_t>(options, "keep_exports")
                                          .value_or(all_exports ? std::numeric_limits<int64_t>::max() : checkpoints),
                      .dtype = given<std::string>(options, "dtype"),
                      .single_file = options.get<bool>("single_file")};
    if (config_.output.single_file && config_.adapter) {
      root_.child("output").reject("single_file", "output.single_file is for whole models, but adapter.name is \"",
                                   config_.adapter->name, "\". Remove it.");
    }
    keep("output", options);
  }

  void read_sample() {
    Table table = root_.child("sample");
    std::vector<Option> keys = host_options("sample");
    keys.push_back({.name = "prompts"});
    const Json list = table.values.value("prompts", Json::array());
    table.values.erase("prompts");
    const Options shared = table.check(keys);
    keep("sample", shared);
    config_.sample = {.defaults = prompt_from(shared),
                      .every = interval(shared, "every").value_or(config_.output.export_every)};

    if (!list.is_array())
      table.reject("prompts", "sample.prompts should be a list, as in prompts = [\"a photo of a cat\"].");
    std::vector<Option> own_keys = prompt_options();
    for (Option& option : own_keys) {
      if (shared.values().contains(option.name)) option.fallback = shared.values().at(option.name);
    }
    config_.settings["sample"]["prompts"] = Json::array();
    for (const Json& entry : list) {
      const Table own{.document = root_.document,
                      .key = concat("sample.prompts.", config_.sample.prompts.size()),
                      .values = entry.is_object() ? entry : Json{{"prompt", entry}}};
      config_.sample.prompts.push_back(prompt_from(own.check(own_keys)));
      if (!own.values.contains("prompt")) own.reject("prompt", own.path("prompt"), " is missing. Say what to draw.");
      config_.settings["sample"]["prompts"].push_back(own.values);
    }
  }

  Table root_;
  Catalog& catalog_;
  Need need_;
  Config config_;
};

}  // namespace

Config load_config(const Document& document, Catalog& catalog, Need need) {
  return Reader(document, catalog, need).read();
}

}  // namespace gesso
