#include "config/schema.h"

#include <algorithm>

#include "config/document.h"
#include "util/embedded.h"

namespace gesso {
namespace {

using enum OptionType;

constexpr double unbounded = std::numeric_limits<double>::infinity();
constexpr double most_steps = 1e9;
const Value unset;

Option plain(std::string name, OptionType type, Value fallback, std::string help) {
  return {.name = std::move(name), .type = type, .fallback = std::move(fallback), .help = std::move(help)};
}

Option ranged(std::string name, OptionType type, Value fallback, double min, double max, std::string help) {
  Option option = plain(std::move(name), type, std::move(fallback), std::move(help));
  option.min = min;
  option.max = max;
  return option;
}

/// The first word is the default.
Option choice(std::string name, std::vector<std::string> words, std::string help) {
  Option option = plain(std::move(name), text, words.front(), std::move(help));
  option.words = std::move(words);
  return option;
}

/// "auto" is allowed too, and is the default.
Option automatic(std::string name, OptionType type, std::string help, double min = -unbounded, double max = unbounded) {
  Option option = ranged(std::move(name), type, "auto", min, max, std::move(help));
  option.words = {"auto"};
  return option;
}

Option or_word(const char* word, Option option) {
  option.words.emplace_back(word);
  return option;
}

/// The key that names a table's plugin.
Option selector(const char* table, std::string help) {
  return plain("name", text, known_components().at("defaults").at(table).get<std::string>(), std::move(help));
}

std::vector<Option> data_options() {
  return {
      plain("path", path, unset, "A folder of images, each with a .txt caption"),
      automatic("resolution", integer,
                "The side of a square of the buckets' area, or a list to train each image at each; auto is the model's",
                8, 8192),
      plain("buckets", boolean, true, "Aspect ratio bucketing; false crops every image to a square"),
      automatic("repeats", integer, "How often each image appears in an epoch; auto is 1, or the 10 of 10_name", 1,
                100000),
      or_word("numbered", plain("subfolders", boolean, true,
                                "Whether the images in folders below it are used too; numbered takes only those "
                                "directly in folders such as 10_name, as kohya does")),
      plain("numbered_folders", boolean, true, "Whether a folder called 10_name repeats its images 10 times"),
      plain("upscale", boolean, true, "Whether small images are enlarged, or get smaller buckets"),
      ranged("min_resolution", number, 0.0, 0, 1e5, "Images with less area than a square of this side are excluded"),
      ranged("min_side", integer, 0, 0, 1e5, "Images with a side shorter than this are excluded"),
      choice("crop", {"center", "centre", "random"}, "Which part of an image fills its bucket"),
      plain("flip", boolean, false, "Whether half of the uses are mirrored"),
      choice("damaged", {"stop", "exclude"}, "What a damaged image or caption does to the start"),
      plain("trigger", text, unset, "A phrase that every caption starts with"),
      ranged("weight", number, 1.0, 0, unbounded, "Multiplies the loss on these images"),
      plain("regularize", boolean, false, "Prior preservation: whether these are DreamBooth's regularisation images"),
      plain("masks", path, unset, "A folder with a mask for each image, under the same name; white is trained"),
      plain("alpha_mask", boolean, false, "Whether each image's transparency is its mask, in place of masks"),
      plain("inputs", paths, unset, "Folders of reference, source or control images, matched by name"),
      ranged("input_dropout", number, 0.0, 0, 1.0 / 3,
             "For InstructPix2Pix: the share of uses without the caption, without the source, and without both"),
      plain("inpaint_masks", path, unset,
            "For an inpainting model: a folder with a mask for each image; white is painted anew. Random by default"),
      plain("rejected", path, unset, "A folder with the less liked image of each pair, matched by name"),
      ranged("holdout", number, 0.0, 0, 1e6, "Validation images, which are only measured: a count, or a share below 1"),
      plain("captions.extension", text, "auto",
            "That of caption files; auto is .txt or else .caption, and none reads no files"),
      or_word("none", automatic("captions.table", path, "A CSV or JSONL file; auto finds metadata.* and captions.*")),
      plain("captions.column", text, "auto", "The table's column of captions"),
      plain("captions.encoding", text, "auto", "That of files which are neither UTF-8 nor UTF-16, such as cp1252"),
      choice("captions.missing", {"auto", "stop", "exclude", "empty", "folder", "filename"},
             "What an image without a caption gets; auto stops, unless there is a trigger and no caption at all"),
      plain("captions.fallback", text, unset, "The caption of an image that has none, in place of captions.missing"),
      choice("captions.lines", {"join", "alternatives", "first"},
             "Whether a caption's lines are one text, each use takes one, or only the first counts"),
      plain("captions.trigger_anywhere", boolean, false,
            "Whether a caption that has the trigger anywhere, and not just at its start, is left as it is"),
      plain("captions.shuffle", boolean, false, "Whether a caption's comma-separated tags are shuffled"),
      ranged("captions.keep", integer, 0, 0, 1000, "How many tags stay at the front, and are never dropped"),
      ranged("captions.tag_dropout", number, 0.0, 0, 1, "The share of the other tags that is dropped"),
      ranged("captions.dropout", number, 0.0, 0, 1, "The share of uses that get an empty caption")};
}

std::vector<Option> embedding_options() {
  return {plain("token", text, unset, "Textual inversion: the new word, as the captions have it"),
          plain("init", text, unset, "Words whose vectors it starts from; random ones by default"),
          automatic("vectors", integer, "How many tokens it becomes; auto is as many as init, or 1", 1, 75),
          ranged("lr", number, unset, 0, unbounded, "Its learning rate; optimizer.lr by default"),
          ranged("train_share", number, 1.0, 0, 1, "The share of the run after which it stays as it is")};
}

std::vector<Option> objective_options() {
  return {
      selector("objective", "An objective plugin's name"),
      choice("timesteps", {"auto", "uniform", "logit_normal", "cubic"},
             "How noise levels are drawn; cubic is 1 - u^3, and auto is the family's way"),
      ranged("logit_mean", number, 0.0, -10, 10, "For logit_normal; above 0 is towards noise"),
      ranged("logit_std", number, 1.0, 0, 10, "For logit_normal"),
      or_word("resolution",
              automatic("shift", number, "Above 1 moves the draws towards noise; auto follows the model's sampler",
                        1e-3, 1e3)),
      ranged("timestep_range", numbers, std::vector{0.0, 1.0}, 0, 1, "The draws are scaled into this; 1 is all noise"),
      automatic("guidance", number, "Distilled guidance: what a model with that input is told in training", 0, 100),
      ranged("noise_offset", number, 0.0, 0, 1, "The size of a random offset to each channel of the noise"),
      ranged("adaptive_noise_scale", number, 0.0, -10, 10,
             "Adds this times the size of a latent channel's mean to noise_offset"),
      ranged("pyramid_levels", integer, 0, 0, 20, "How many ever coarser layers are added to the noise"),
      ranged("pyramid_discount", number, 0.3, 0, 1, "The size of each such layer against the one before"),
      ranged("unmasked_weight", number, 0.0, 0, 1, "The weight of the loss where a mask is black"),
      ranged("prior_weight", number, 1.0, 0, unbounded, "The weight of the prior preservation loss")};
}

std::vector<Option> memory_options() {
  const auto blocks = [](const char* name, const char* help) {
    return or_word("all", or_word("none", automatic(name, integer, help, 0, 1e6)));
  };
  return {
      automatic("budget", bytes,
                "The VRAM that each rank may use, or on a CPU its memory; auto is what is free, less a margin"),
      automatic("host_budget", bytes, "The same for RAM"),
      choice("quantize", {"none", "auto", "int8", "fp8", "nf4"},
             "How frozen weights are stored, which changes the numbers"),
      automatic("pass_size", integer,
                "Micro-batch size: fewer images than train.batch_size, with more gradient accumulation", 1, 65536),
      or_word("selective", blocks("recompute",
                                  "Gradient checkpointing: how many blocks run again in backward, in place of keeping "
                                  "activations; selective is all, but without their attention")),
      automatic("offload_inputs", boolean, "Activation offload: whether those blocks' inputs wait in RAM"),
      blocks("stream", "Block swap: how many blocks' weights stay in RAM, and come to VRAM when they are needed"),
      automatic("pin", boolean, "Whether frozen swapped blocks come from pinned RAM, and not from their files"),
      automatic("offload_optimizer", boolean,
                "Optimizer offload: whether gradients and the optimizer's state are in RAM"),
      automatic("stream_encoders", boolean,
                "Block swap for text encoders: whether they come to VRAM a layer at a time"),
      automatic("save_in_background", boolean, "Whether checkpoints are written from a copy while training goes on"),
      or_word("none", automatic("vae_tile", integer, "The side of the VAE's tiles, in pixels; auto tiles only samples",
                                16, 8192))};
}

std::vector<Option> distributed_options() {
  Option shard_ranks =
      ranged("shard_ranks", integer, "all", 2, 1e6, "How many ranks share one copy of the model under FSDP");
  shard_ranks.words = {"all", "machine"};
  return {
      ranged("nproc", integer, 1, 1, 65536, "How many processes to start on this machine, one for each GPU"),
      choice("strategy", {"auto", "ddp", "fsdp"}, "auto is ddp if that fits"),
      shard_ranks,
      plain("wrap", texts, unset, "The classes of the blocks that FSDP gathers one at a time; the family's by default"),
      plain("exclude", texts, unset, "The classes of those that stay whole on every rank; the family's by default"),
      plain("reshard", boolean, true, "Whether FSDP frees a block after forward, and gathers it again for backward"),
      ranged("timeout", integer, 600, 1, 6e5, "The seconds without progress after which a run of several ranks ends")};
}

/// What `[sample]` sets for all prompts and each prompt may set for itself.
std::vector<Option> image_options() {
  return {plain("negative", text, unset, "What to steer away from, for models that take a negative prompt"),
          automatic("size", size,
                    "Width and height; auto is the first dataset's highest resolution, square or in the first input "
                    "image's shape"),
          plain("images", paths, unset, "The reference, source or control images"),
          plain("mask", path, unset, "For an inpainting model: white is painted anew"),
          ranged("seed", integer, 0, 0, unbounded, "The seed of the starting noise"),
          automatic("steps", integer, "Sampler steps; auto is what the release recommends", 1, 1000),
          automatic("guidance", number,
                    "CFG scale, or distilled guidance for a model that takes it; auto is what the release recommends",
                    0, 100),
          plain("sampler", text, "auto", "auto is the model folder's sampler")};
}

std::vector<Option> sample_options() {
  std::vector<Option> options = image_options();
  options.insert(options.begin(), automatic("every", interval, "When to draw the prompts; auto is at every export"));
  return options;
}

}  // namespace

const Json& known_components() {
  static const Json known = parse_toml(std::string(embedded_file("components.toml").value_or("")), "components.toml");
  return known;
}

const std::vector<TableSchema>& host_schema() {
  static const std::vector<TableSchema> tables{
      {"model",
       {plain("path", path, unset, "A diffusers folder, a single file or a hub id"),
        plain("tokenizers", path, unset, "A folder with the tokenizer folders, for a single file"),
        plain("family", text, "auto", "auto detects it from the files"),
        automatic("max_tokens", integer, "The length that captions are cut and padded to", 2, 65536)}},
      {"adapter",
       {selector("adapter", "An adapter plugin's name; none trains all weights, and frozen only [[embeddings]]"),
        ranged("rank", integer, 16, 1, 4096, "The rank of each matrix's update (network dim)"),
        automatic("alpha", number, "The update is scaled by alpha / rank; auto is the rank", 1e-6, 65504),
        ranged("dropout", number, 0.0, 0, 0.95, "The share of the adapter's inner features that is dropped"),
        ranged("rank_dropout", number, 0.0, 0, 0.95,
               "The share of each layer's ranks that is dropped for a whole image"),
        ranged("module_dropout", number, 0.0, 0, 0.95,
               "The share of the layers whose adapter is left out for an image"),
        ranged("max_norm", number, 0.0, 0, unbounded,
               "Each layer's update is scaled down to this norm after a step; 0 turns that off"),
        plain("targets", texts, std::vector<std::string>{"default"}, "Presets and patterns for the denoiser's layers"),
        plain("text_encoders", boolean, false, "Whether CLIP encoders are trained too"),
        plain("init_from", path, unset, "An adapter file, or a ControlNet's folder or file, to start from"),
        plain("helper", path, unset, "A frozen adapter that is on in training, and off in samples and exports")}},
      {"embeddings", embedding_options(), true},
      {"data", data_options(), true},
      {"train",
       {ranged("epochs", integer, unset, 1, most_steps, "The length in passes over the data, in place of steps"),
        ranged("steps", integer, unset, 1, most_steps, "The length in optimizer steps"),
        ranged("batch_size", integer, 1, 1, 65536, "Images in a micro-batch, on each rank"),
        ranged("accumulation", integer, unset, 1, 65536,
               "Gradient accumulation: each rank's micro-batches in a step; 1 unless global_batch is set"),
        ranged("global_batch", integer, unset, 1, 1e7, "Images in an optimizer step, on all ranks together"),
        ranged("seed", integer, 0, 0, unbounded, "Decides the order, the noise, the timesteps and the adapter's start"),
        plain("deterministic", boolean, false,
              "Makes a GPU give the same bits in every run and resume, at some cost in speed"),
        plain("device", text, "auto", "cpu, cuda or cuda:N; auto is the first GPU if there is one"),
        choice("precision", {"auto", "fp32", "bf16", "fp16"},
               "The compute type; auto is fp32 on a CPU, bf16 from Ampere on, and fp16 before"),
        choice("weights", {"fp32", "bf16"},
               "The type of a fully trained model; bf16 halves weights and gradients, and is rounded without bias"),
        automatic("holdout_every", interval, "When to measure the validation loss; auto is at every export"),
        ranged("ema.decay", number, 0.0, 0, 0.999999,
               "Keeps and exports a moving average of the weights, such as 0.999; 0 turns it off"),
        choice("ema.place", {"device", "host"}, "Where that average is kept: in VRAM or in RAM"),
        ranged("max_grad_norm", number, 1.0, 0, unbounded, "Gradients are scaled down to this norm; 0 turns that off"),
        ranged("max_grad_value", number, 0.0, 0, unbounded,
               "Each gradient value is then clipped to this size; it turns max_grad_norm off unless that is set too")}},
      {"objective", objective_options()},
      {"optimizer",
       {selector("optimizer", "An optimizer plugin's name"),
        ranged("lr", number, unset, 0, unbounded, "The learning rate; each optimizer has its own default"),
        ranged("text_encoder_lr", number, unset, 0, unbounded, "The rate of trained text encoders; lr by default")}},
      {"scheduler",
       {selector("scheduler", "A scheduler plugin's name"),
        ranged("warmup_steps", integer, unset, 0, most_steps, "Steps in which the rate climbs from 0"),
        ranged("warmup_share", number, unset, 0, 1, "The same as a share of the run, in place of warmup_steps"),
        ranged("final_lr", number, 0.0, 0, unbounded, "Where a falling rate ends")}},
      {"compile", {plain("name", text, "auto", "A compile strategy's name; auto is the fastest")}},
      {"memory", memory_options()},
      {"distributed", distributed_options()},
      {"cache",
       {plain("dir", path, unset,
              "Where encoded images and captions are kept; $XDG_CACHE_HOME/gesso/encoded by default"),
        ranged("variants", integer, 8, 1, 1000,
               "How many random crops of each image, and shuffles of each caption, are encoded"),
        choice("fill", {"ahead", "on_demand"}, "on_demand encodes only what is needed up to the next checkpoint")}},
      {"sample", sample_options()},
      {"output",
       {plain("dir", path, unset, "The run folder; runs/NAME by default"),
        plain("name", text, unset, "What exports are called; the run folder's or the first dataset's name by default"),
        plain("save_every", interval, 250, R"(When to write a checkpoint; "250 steps, 1 epoch" is at both)"),
        plain("export_every", interval, unset, "When to export; save_every by default"),
        ranged("keep", integer, 3, 1, most_steps, "How many checkpoints to keep"),
        or_word("all",
                automatic("keep_exports", integer, "auto is all for adapters and keep for full models", 1, most_steps)),
        choice("dtype", {"auto", "fp32", "fp16", "bf16"}, "The type of exported weights; auto is the compute type"),
        plain("single_file", boolean, false, "Whether a whole model is also exported in the original layout"),
        plain("tags", boolean, true, "Whether exports list the captions' tags, which model managers show"),
        ranged("disk_wait", integer, 3600, 0, 1e7, "The seconds for which a write is tried again on a full disk"),
        plain("hub.repo", text, unset, "A Hugging Face repository, as owner/name, that each export is pushed to"),
        plain("hub.folder", text, unset, "The folder for them in that repository; its top by default"),
        plain("hub.private", boolean, true, "Whether the repository must be private")}},
      {"trackers", {plain("wandb", text, unset, "A Weights & Biases project to report to; the key is WANDB_API_KEY")}},
  };
  return tables;
}

const std::vector<Option>& host_options(const std::string& table) {
  return std::ranges::find(host_schema(), table, &TableSchema::name)->options;
}

std::vector<Option> prompt_options() {
  std::vector<Option> options = image_options();
  options.insert(options.begin(), plain("prompt", text, unset, "What to draw"));
  return options;
}

}  // namespace gesso
