#pragma once

#include <gesso/options.h>

#include "config/dataset.h"
#include "config/document.h"
#include "config/quantities.h"
#include "util/place.h"

namespace gesso {

class AdapterKind;
class Catalog;
class Family;
class Objective;
class Optimizer;
class Scheduler;
class Strategy;
enum class Role : uint8_t;

/// A component of a plugin, with the values of its table. The catalog owns the component.
template <class Kind>
struct Chosen {
  std::string name;
  const Kind* component = nullptr;
  Options options;
};

struct Prompt {
  std::string text;
  std::optional<std::string> negative;
  std::optional<Size> size;
  int64_t seed = 0;
  std::optional<int64_t> steps;
  std::optional<double> guidance;
  std::optional<std::string> sampler;
  std::vector<fs::path> images;
  fs::path mask;
};

/// By name, in the order in which they are asked to read a file.
using AdapterKinds = std::vector<std::pair<std::string, const AdapterKind*>>;

struct AdapterSettings {
  Chosen<AdapterKind> kind;  ///< without a component, if no adapter is trained
  double dropout = 0, rank_dropout = 0, module_dropout = 0;
  double max_norm = 0;
  double lr_ratio = 1;  ///< LoRA+: the up matrices' rate over the down matrices'
  fs::path init_from, helper;
  AdapterKinds readers;             ///< of those files
  std::vector<std::string> stated;  ///< the keys that the config sets itself
};

/// One of [[embeddings]].
struct NewWord {
  std::string key;  ///< as "embeddings.0", for messages
  std::string token, init;
  std::optional<int64_t> vectors;
};

/// One thing that a run trains.
struct Trainable {
  enum class Kind : uint8_t { weights, adapter, tokens };

  Role role;  ///< of its network. Among the text encoders, it stands for each that the family lets be trained
  Kind kind;
  std::vector<std::string> targets;  ///< presets and patterns for an adapter's layers
  size_t word = 0;                   ///< for tokens, among the config's
  std::optional<double> own_rate;    ///< if it does not follow optimizer.lr
  double rate = 0;                   ///< at the schedule's peak
  double share = 1;                  ///< of the run, after which its rate is 0
};

/// How each image's noise and timestep are drawn, and the plugin that makes a loss of them.
struct ObjectiveSettings {
  Chosen<Objective> kind;
  std::optional<std::string> timesteps;
  double logit_mean = 0, logit_std = 1;
  std::optional<double> shift;
  bool shift_by_resolution = false;
  std::vector<double> timestep_range{0, 1};
  std::optional<double> guidance;
  double noise_offset = 0, adaptive_noise_scale = 0;
  int64_t pyramid_levels = 0;
  double pyramid_discount = 0, unmasked_weight = 0, prior_weight = 1;
};

/// A checked config. An empty optional is "auto", which the plan decides, or a setting that was left out.
struct Config {
  std::string model;  ///< an absolute path, or a hub id
  fs::path tokenizers;
  Chosen<Family> family;
  std::vector<Trainable> trainables;
  AdapterSettings adapter;
  std::vector<NewWord> words;
  std::vector<Dataset> data;

  struct Train {
    Interval length;
    int64_t batch_size = 1, global_batch = 1, seed = 0;
    std::string device;
    std::optional<std::string> precision;
    double max_grad_norm = 0, max_grad_value = 0;
    std::string weights;
    std::optional<Interval> validate_every;
    double ema_decay = 0;
    bool ema_on_host = false;
    bool deterministic = false;
    std::string card;  ///< the GPU that `gesso plan --gpu` names; empty for this machine's own device
  } train;

  ObjectiveSettings objective;
  Chosen<Optimizer> optimizer;
  Chosen<Scheduler> scheduler;
  struct Rates {
    double peak = 0, final = 0;
    std::optional<int64_t> warmup_steps;
    std::optional<double> warmup_share;
  } rates;

  /// The one that is named, or for "auto" all that take the options, the best first.
  std::vector<Chosen<Strategy>> strategies;
  struct Memory {
    std::optional<int64_t> budget, host_budget;
    std::string quantize;
    std::optional<int64_t> micro_batch, checkpointed, swapped;
    std::optional<bool> offload_inputs, pin, offload_optimizer, swap_encoders, save_in_background;
    std::optional<int64_t> vae_tile;
    bool selective = false;  ///< whether the checkpointed blocks are
  } memory;

  struct Distributed {
    Place place;  ///< this process's, or that of rank 0 in the run that Gesso would start
    std::string strategy;
    int64_t shard_ranks = 1;
    std::optional<std::vector<std::string>> wrap, exclude;
    bool reshard = true;
    int64_t timeout = 0;  ///< in seconds
  } distributed;

  fs::path cache_dir;
  int64_t cache_variants = 1;
  bool cache_on_demand = false;
  struct Sample {
    Prompt defaults;
    std::vector<Prompt> prompts;
    Interval every;
  } sample;

  struct Output {
    fs::path dir;
    std::string name;
    Interval save_every, export_every;
    int64_t keep = 0, keep_exports = 0;
    std::optional<std::string> dtype;
    bool single_file = false;
    bool tags = true;       ///< whether exports list the captions' tags
    int64_t disk_wait = 0;  ///< in seconds
    struct Hub {
      std::string repo, folder;  ///< nothing is pushed without a repository
      bool is_private = true;
    } hub;
  } output;

  std::string wandb_project;  ///< empty if the run is not reported there

  /// Every setting, defaults included, in the form of a config file.
  Json settings;

  /// Null if neither weights nor an adapter are trained in such a network.
  const Trainable* trainable(Role role) const;
  /// Whether the network's own weights stay as they are, so that they may be quantised, and take no gradient.
  bool is_frozen(Role role) const;
  bool trains(Trainable::Kind kind) const;
  /// Of an optimizer's, that suits the family and the adapter kind.
  double share_of_default_rate() const;
};

/// Sampling needs neither data nor a length. To check the settings alone, the model need not be there.
enum class Need : uint8_t { settings, model, training };

Config load_config(const Document& document, Catalog& catalog, Need need);

}  // namespace gesso
