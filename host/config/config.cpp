#include "config/config.h"

#include <gesso/adapter.h>
#include <gesso/family.h>
#include <gesso/family_extensions.h>
#include <gesso/log.h>
#include <gesso/optimizer.h>
#include <gesso/scope.h>

#include "config/components.h"
#include "config/schema.h"
#include "config/trainables.h"
#include "plugins/catalog.h"

namespace gesso {
namespace {

std::optional<Interval> interval(const Options& options, const std::string& name) {
  if (const auto steps = given<int64_t>(options, name)) return Interval{.steps = *steps};
  return parse_interval(given<std::string>(options, name).value_or(""));
}

Prompt prompt_from(const Options& options) {
  return {.text = options.find<std::string>("prompt") != nullptr ? options.get<std::string>("prompt") : "",
          .negative = given<std::string>(options, "negative"),
          .size = parse_size(options.get<std::string>("size")),
          .seed = options.get<int64_t>("seed"),
          .steps = given<int64_t>(options, "steps"),
          .guidance = given<double>(options, "guidance"),
          .sampler = given<std::string>(options, "sampler"),
          .images = given_paths(options, "images"),
          .mask = given<std::string>(options, "mask").value_or("")};
}

/// Reads one table after another into a `Config`.
class Reader {
 public:
  Reader(const Document& document, Catalog& catalog, Need need)
      : root_{.document = document, .key = "", .values = document.root()}, catalog_(catalog), need_(need) {}

  Config read() && {
    read_root();
    read_trainables(root_, catalog_, config_);
    read_data();
    read_distributed();
    read_train();
    read_rates();
    read_objective();
    read_small_tables();
    read_output();
    read_sample();
    if (need_ == Need::settings) return std::move(config_);
    config_.family = choose_family(root_.child("model"), catalog_);
    config_.model = keep("model", config_.family.options).get<std::string>("path");
    config_.tokenizers = given<std::string>(config_.family.options, "tokenizers").value_or("");
    scale_default_rate(config_.share_of_default_rate());
    return std::move(config_);
  }

 private:
  Options check(const std::string& table) const { return root_.child(table).check(host_options(table)); }

  Options keep(const std::string& table, Options options) {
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

  void read_data() {
    const Json list = root_.values.value("data", Json::array());
    if (!list.is_array() || !std::ranges::all_of(list, &Json::is_object) || (list.empty() && need_ == Need::training)) {
      root_.reject("data", "Training needs a dataset. Add [[data]], and under it path = \"the folder of images\".");
    }
    config_.settings["data"] = Json::array();
    for (const Table& table : root_.children("data")) {
      const Options options = table.check(host_options("data"));
      config_.data.push_back(dataset_from(table, options));
      config_.settings["data"].push_back(settings_of(options, host_options("data")));
    }
    if (!list.empty() && std::ranges::all_of(config_.data, &Dataset::regularize)) {
      root_.reject("data", "Every dataset has regularize = true, so there is nothing to learn. Add one without it.");
    }
  }

  void read_distributed() {
    const Table table = root_.child("distributed");
    const Options options = keep("distributed", check("distributed"));
    const auto classes = [&](const char* key) {
      const auto* names = options.find<std::vector<std::string>>(key);
      return names != nullptr ? std::optional(*names) : std::nullopt;
    };
    const auto nproc = options.get<int64_t>("nproc");
    const auto meeting = need_ == Need::training ? meeting_from_environment() : std::nullopt;
    const Place place = meeting ? meeting->place : Place{.ranks = nproc, .local_ranks = nproc};
    const int64_t shard_ranks =
        given<int64_t>(options, "shard_ranks")
            .value_or(given<std::string>(options, "shard_ranks") == "all" ? place.ranks : place.local_ranks);
    config_.distributed = {.place = place,
                           .strategy = options.get<std::string>("strategy"),
                           .shard_ranks = std::min(shard_ranks, place.ranks),
                           .wrap = classes("wrap"),
                           .exclude = classes("exclude"),
                           .reshard = options.get<bool>("reshard"),
                           .timeout = options.get<int64_t>("timeout")};
    if (place.ranks % config_.distributed.shard_ranks != 0) {
      table.reject("shard_ranks", "distributed.shard_ranks gives groups of ", shard_ranks, ", but the run has ",
                   place.ranks, " ranks. Choose a divisor, or \"all\".");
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
                   batch_size, "), but a step is at least one micro-batch. Lower batch_size or raise global_batch.");
    }
    if (options.get<double>("max_grad_value") > 0 && !table.values.contains("max_grad_norm"))
      options.set("max_grad_norm", 0.0);
    config_.train = {.length = {.steps = steps.value_or(0), .epochs = epochs.value_or(0)},
                     .batch_size = batch_size,
                     .global_batch = global_batch.value_or(batch_size * accumulation * config_.distributed.place.ranks),
                     .seed = options.get<int64_t>("seed"),
                     .device = options.get<std::string>("device"),
                     .precision = given<std::string>(options, "precision"),
                     .max_grad_norm = options.get<double>("max_grad_norm"),
                     .max_grad_value = options.get<double>("max_grad_value"),
                     .weights = options.get<std::string>("weights"),
                     .validate_every = interval(options, "holdout_every"),
                     .ema_decay = options.get<double>("ema.decay"),
                     .ema_on_host = options.get<std::string>("ema.place") == "host",
                     .deterministic = options.get<bool>("deterministic")};
    const bool all_frozen = !config_.trains(Trainable::Kind::weights);
    if (config_.train.weights == "bf16" && (all_frozen || config_.train.precision == "fp16")) {
      table.reject("weights", "train.weights is \"bf16\", which ",
                   all_frozen ? "is for adapter.name = \"none\": adapters are small, and stay in fp32"
                              : "cannot hold the gradients of train.precision = \"fp16\"",
                   ". Change one.");
    }
    keep("train", options);
  }

  void settle_rate() {
    Options& options = config_.optimizer.options;
    const std::string& name = config_.optimizer.name;
    const OptimizerTraits traits = config_.optimizer.component->traits(options);
    const Table table = root_.child("optimizer");
    if (config_.train.weights == "bf16" && !traits.takes_bf16) {
      table.reject("name", "optimizer.name is \"", name,
                   "\", which needs fp32 weights, but train.weights is \"bf16\". Change one.");
    }
    for (const std::string key : {"lr", "text_encoder_lr"}) {
      const auto rate = given<double>(options, key);
      if (rate && !traits.follows_rate) {
        table.reject(key, "optimizer.", key, " is set, but with these options ", name, " sets its own rate. Keep one.");
      }
      const bool frozen = key == "lr" && rate == 0 && given<double>(options, "text_encoder_lr") > 0;
      if (rate && !frozen && (*rate < traits.lowest_rate || *rate > traits.highest_rate)) {
        log::warn(concat("optimizer.", key, " is ", *rate, ", but ", name, " usually runs from ", traits.lowest_rate,
                         " to ", traits.highest_rate, ". Its default is ", traits.default_rate, "."));
      }
    }
    if (config_.adapter.lr_ratio != 1 && !traits.follows_rate)
      table.reject("name", "adapter.lr_ratio is set, but with these options ", name, " sets its own rate. Keep one.");
    for (const Trainable& one : config_.trainables) {
      if (!one.own_rate || traits.follows_rate) continue;
      table.reject("name", config_.words[one.word].key, ".lr is set, but with these options ", name,
                   " sets its own rate. Keep one.");
    }
    // A default near 1 is a factor on the optimizer's own estimate, which suits any model.
    rate_is_open_ = traits.follows_rate && !given<double>(options, "lr") && traits.default_rate < 0.1;
    if (traits.follows_rate) options.set("lr", given<double>(options, "lr").value_or(traits.default_rate));
  }

  void scale_default_rate(double share) {
    if (share == 1 || !rate_is_open_) return;
    Options& options = config_.optimizer.options;
    options.set("lr", config_.rates.peak *= share);
    keep("optimizer", options);
    for (Trainable& one : config_.trainables) one.rate = one.own_rate.value_or(config_.rates.peak);
  }

  void read_rates() {
    config_.optimizer = choose_optimizer(root_.child("optimizer"), catalog_);
    config_.scheduler = choose_scheduler(root_.child("scheduler"), catalog_);
    Options& optimizer = config_.optimizer.options;
    settle_rate();
    const Options scheduler = keep("scheduler", config_.scheduler.options);
    config_.rates = {.peak = given<double>(keep("optimizer", optimizer), "lr").value_or(0),
                     .final = scheduler.get<double>("final_lr"),
                     .warmup_steps = given<int64_t>(scheduler, "warmup_steps"),
                     .warmup_share = given<double>(scheduler, "warmup_share")};
    const auto encoders_rate = given<double>(optimizer, "text_encoder_lr");
    for (Trainable& one : config_.trainables) {
      if (&one == config_.trainable(Role::text_encoder)) one.own_rate = encoders_rate;
      one.rate = one.own_rate.value_or(config_.rates.peak);
    }

    if (encoders_rate && config_.trainable(Role::text_encoder) == nullptr) {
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

  void read_objective() {
    const Chosen<Objective> kind = choose_objective(root_.child("objective"), catalog_);
    const Options options = keep("objective", kind.options);
    const auto number = [&](const char* key) { return options.get<double>(key); };
    config_.objective = {.kind = kind,
                         .timesteps = given<std::string>(options, "timesteps"),
                         .logit_mean = number("logit_mean"),
                         .logit_std = number("logit_std"),
                         .shift = given<double>(options, "shift"),
                         .shift_by_resolution = given<std::string>(options, "shift").has_value(),
                         .timestep_range = options.get<std::vector<double>>("timestep_range"),
                         .guidance = given<double>(options, "guidance"),
                         .noise_offset = number("noise_offset"),
                         .adaptive_noise_scale = number("adaptive_noise_scale"),
                         .pyramid_levels = options.get<int64_t>("pyramid_levels"),
                         .pyramid_discount = number("pyramid_discount"),
                         .unmasked_weight = number("unmasked_weight"),
                         .prior_weight = number("prior_weight")};
    if (!std::ranges::is_sorted(config_.objective.timestep_range)) {
      root_.child("objective")
          .reject("timestep_range", "objective.timestep_range runs backwards. Put the lower end first.");
    }
  }

  void read_small_tables() {
    config_.strategies = choose_strategies(root_.child("compile"), catalog_);
    keep("compile", config_.strategies[0].options);

    const Options memory = keep("memory", check("memory"));
    const auto count = [&](const char* key) {
      const auto word = given<std::string>(memory, key);
      return word ? std::optional(*word == "none" ? 0 : std::numeric_limits<int64_t>::max())
                  : given<int64_t>(memory, key);
    };
    config_.memory = {.budget = parse_bytes(memory.get<std::string>("budget")),
                      .host_budget = parse_bytes(memory.get<std::string>("host_budget")),
                      .quantize = memory.get<std::string>("quantize"),
                      .micro_batch = count("pass_size"),
                      .checkpointed = count("recompute"),
                      .swapped = count("stream"),
                      .offload_inputs = given<bool>(memory, "offload_inputs"),
                      .pin = given<bool>(memory, "pin"),
                      .offload_optimizer = given<bool>(memory, "offload_optimizer"),
                      .swap_encoders = given<bool>(memory, "stream_encoders"),
                      .save_in_background = given<bool>(memory, "save_in_background"),
                      .vae_tile = count("vae_tile"),
                      .selective = given<std::string>(memory, "recompute") == "selective"};

    config_.wandb_project = given<std::string>(keep("trackers", check("trackers")), "wandb").value_or("");

    Options cache = check("cache");
    config_.cache_dir = given<std::string>(cache, "dir").value_or(user_cache_folder() / "encoded");
    cache.set("dir", config_.cache_dir.string());
    config_.cache_on_demand = cache.get<std::string>("fill") == "on_demand";
    config_.cache_variants = keep("cache", cache).get<int64_t>("variants");
  }

  void read_output() {
    Options options = check("output");
    const auto dir = given<std::string>(options, "dir");
    const fs::path namesake = dir ? fs::path(*dir) : (config_.data.empty() ? fs::path("run") : config_.data[0].path);
    const std::string name = given<std::string>(options, "name").value_or(namesake.filename());
    if (name.empty() || name.find_first_of(std::string_view("/\0", 2)) != std::string::npos || name == "..") {
      root_.child("output").reject("name", "output.name is \"", name,
                                   "\", but should be a file name. Put folders in output.dir.");
    }
    options.set("name", name);
    options.set("dir", dir.value_or(root_.document.folder() / "runs" / name));
    if (!interval(options, "export_every")) options.set("export_every", options.values().at("save_every"));

    const auto checkpoints = options.get<int64_t>("keep");
    const bool exports_model = config_.trains(Trainable::Kind::weights);
    const bool all_exports = !exports_model || given<std::string>(options, "keep_exports") == "all";
    config_.output = {.dir = options.get<std::string>("dir"),
                      .name = name,
                      .save_every = interval(options, "save_every").value_or(Interval()),
                      .export_every = interval(options, "export_every").value_or(Interval()),
                      .keep = checkpoints,
                      .keep_exports = given<int64_t>(options, "keep_exports")
                                          .value_or(all_exports ? std::numeric_limits<int64_t>::max() : checkpoints),
                      .dtype = given<std::string>(options, "dtype"),
                      .single_file = options.get<bool>("single_file"),
                      .tags = options.get<bool>("tags"),
                      .disk_wait = options.get<int64_t>("disk_wait"),
                      .hub = {.repo = given<std::string>(options, "hub.repo").value_or(""),
                              .folder = given<std::string>(options, "hub.folder").value_or(""),
                              .is_private = options.get<bool>("hub.private")}};
    if (config_.output.single_file && config_.is_frozen(Role::denoiser)) {
      root_.child("output").reject("single_file", "output.single_file is for whole models, but adapter.name is \"",
                                   config_.adapter.kind.name, "\". Remove it.");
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
      const Options options = own.check(own_keys);
      config_.sample.prompts.push_back(prompt_from(options));
      if (!own.values.contains("prompt")) own.reject("prompt", own.path("prompt"), " is missing. Say what to draw.");
      Json resolved = own.values;
      for (const char* key : {"images", "mask"}) {
        if (resolved.contains(key)) resolved[key] = to_json(options.values().at(key));
      }
      config_.settings["sample"]["prompts"].push_back(resolved);
    }
  }

  Table root_;
  Catalog& catalog_;
  Need need_;
  bool rate_is_open_ = false;  ///< whether the family and the adapter kind may change it
  Config config_;
};

}  // namespace

const Trainable* Config::trainable(Role role) const {
  const auto found = std::ranges::find_if(
      trainables, [&](const Trainable& one) { return one.role == role && one.kind != Trainable::Kind::tokens; });
  return found == trainables.end() ? nullptr : &*found;
}

bool Config::is_frozen(Role role) const {
  return std::ranges::none_of(
      trainables, [&](const Trainable& one) { return one.role == role && one.kind == Trainable::Kind::weights; });
}

double Config::share_of_default_rate() const {
  const auto* of_family = static_cast<const double*>(family.component->extension(default_rate_share));
  const Chosen<AdapterKind>& kind = adapter.kind;
  return (of_family != nullptr ? *of_family : 1) *
         (kind.component != nullptr ? kind.component->traits(kind.options).default_rate_share : 1);
}

bool Config::trains(Trainable::Kind kind) const { return std::ranges::count(trainables, kind, &Trainable::kind) > 0; }

Config load_config(const Document& document, Catalog& catalog, Need need) {
  return Reader(document, catalog, need).read();
}

}  // namespace gesso
