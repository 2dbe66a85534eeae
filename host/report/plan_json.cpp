#include "report/plan_json.h"

#include <gesso/prediction.h>
#include <gesso/version.h>

#include "cache/demand.h"
#include "plan/disk.h"
#include "plugins/catalog.h"
#include "report/plan_text.h"
#include "util/text.h"

namespace gesso {
namespace {

Json versions(Catalog& catalog) {
  Json plugins = Json::object();
  for (const Plugin& plugin : catalog.plugins()) {
    if (plugin.loaded) plugins[plugin.note.name] = plugin.note.version;
  }
  return {{"gesso", GESSO_VERSION}, {"libtorch", GESSO_LIBTORCH_VERSION}, {"plugins", plugins}};
}

Json adapter_json(const Plan& plan) {
  const Config& config = plan.config;
  Json adapter{{"name", config.adapter ? config.adapter->name : "none"}};
  if (config.adapter) {
    Json ranks = Json::array();
    for (const RankCount& one : plan.work.ranks)
      ranks.push_back({{"rank", one.rank}, {"alpha", one.alpha}, {"layers", one.layers}});
    const bool from_file = !config.adapter->init_from.empty();
    const bool differs = from_file && !ranks.empty();
    adapter.update({{"rank", differs ? plan.work.ranks[0].rank : config.adapter->rank},
                    {"alpha", differs ? plan.work.ranks[0].alpha : config.adapter->alpha},
                    {"ranks", ranks},
                    {"targets", config.adapter->targets}});
    if (from_file) adapter["init_from"] = config.adapter->init_from.string();
  }
  if (config.train_text_encoders) adapter["text_encoder_lr"] = config.rates.text_encoder_peak;
  return adapter;
}

/// The type is read off the target that training will use.
Json prediction_json(const Model& model) {
  const NoiseLevel level = model.noise_level(0.5);
  const auto aims_at = [&](double signal, double noise) {
    return level.target_signal == signal && level.target_noise == noise;
  };
  const char* type = "another target";
  if (aims_at(0, 1)) type = "epsilon";
  if (aims_at(-1, 1)) type = "flow";
  if (aims_at(-level.noise, level.signal)) type = "v";
  const auto* origin = static_cast<const char*>(model.extension(prediction_origin));
  return {{"type", type},
          {"zero_terminal_snr", !aims_at(-1, 1) && model.noise_level(1).signal == 0},
          {"from", origin != nullptr ? origin : "the family"}};
}

/// The first that the run uses, of an image that is to be learned.
Json example_caption(const Plan& plan) {
  constexpr int64_t most_draws = 1000;
  for (int64_t step = 1; step <= std::min(plan.steps, most_draws); ++step) {
    for (const Draw& draw : plan.order.update(step)) {
      const Image& image = plan.manifest.images[draw.image];
      const std::string text = use_of(plan, draw).caption;
      if (!text.empty() && !image.dataset->regularize) return {{"picture", image.path.string()}, {"text", text}};
      if (draw.position > most_draws) return {};
    }
  }
  return {};
}

std::string export_forms(const Config& config) {
  if (!config.adapter) return config.output.single_file ? "a diffusers folder and a single file" : "a diffusers folder";
  return config.adapter->name == "lora" ? "kohya's and diffusers' form"
                                        : "kohya's form only, because diffusers cannot load a " + config.adapter->name;
}

/// The rates of evenly spaced updates, from the first to the last.
std::vector<double> rate_curve(const Plan& plan) {
  std::vector<double> rates(std::min<int64_t>(plan.steps, 200));
  for (int64_t i = 0; i < std::ssize(rates); ++i)
    rates[i] = plan.rate(1 + i * (plan.steps - 1) / std::max<int64_t>(1, std::ssize(rates) - 1));
  return rates;
}

Json data_json(const Plan& plan) {
  Json buckets = Json::array();
  for (const auto& [size, samples] : plan.buckets()) {
    buckets.push_back({{"width", size.width}, {"height", size.height}, {"samples", samples}});
  }
  Json excluded = Json::array();
  for (const auto& [path, reason] : plan.manifest.excluded)
    excluded.push_back({{"path", path.string()}, {"reason", reason}});
  const auto count = [&](const auto& condition) { return std::ranges::count_if(plan.manifest.images, condition); };
  const auto with_lines = [&](CaptionRules::Lines rule) {
    return count(
        [&](const Image& p) { return p.dataset->captions.lines == rule && p.caption.find('\n') != std::string::npos; });
  };
  return {{"pictures", plan.manifest.images.size()},
          {"samples", plan.order.samples()},
          {"held_out", plan.validation_images()},
          {"regularization", count([](const Image& p) { return p.dataset->regularize; })},
          {"upscaled", count([](const Image& p) {
             return p.bucket.width > p.original.width || p.bucket.height > p.original.height;
           })},
          {"masked", count([](const Image& p) { return p.masked; })},
          {"example_caption", example_caption(plan)},
          {"empty_captions", count([](const Image& p) { return p.has_caption && p.caption.empty(); })},
          {"missing_captions", count([](const Image& p) { return !p.has_caption; })},
          {"joined_captions", with_lines(CaptionRules::joined)},
          {"alternative_captions", with_lines(CaptionRules::alternatives)},
          {"first_line_captions", with_lines(CaptionRules::first)},
          {"numbered_folders", plan.manifest.numbered_folders},
          {"buckets", buckets},
          {"excluded", excluded}};
}

Json ranks_json(const Plan& plan) {
  const Json declared = sharding_json(*plan.config.family.component)["exclusions"];
  Json exclusions = Json::array();
  for (const std::string& name : plan.sharding.exclude) {
    const auto known = std::ranges::find(declared, Json(name), [](const Json& one) { return one["class"]; });
    exclusions.push_back(known != declared.end() ? *known
                                                 : Json{{"class", name}, {"reason", "distributed.exclude names it"}});
  }
  return {{"ranks", plan.world->place().ranks},
          {"strategy", plan.sharded() ? "fsdp" : (plan.world->alone() ? "none" : "ddp")},
          {"shard_ranks", plan.sharding.ranks},
          {"wrap_classes", plan.sharding.wrap},
          {"exclusions", exclusions}};
}

Json quantised_json(const Plan& plan, const OpenedModel& opened) {
  Json parts = Json::object();
  for (const auto& network : opened.networks()) {
    const NetworkSpec& spec = network->spec;
    if (!opened.quantised_parts().contains(spec.folder)) continue;
    const bool is_denoiser = spec.role == Role::denoiser;
    std::string held = name_of(is_denoiser ? plan.type : plan.encoder_type());
    if (std::ranges::any_of(network->weights, [](const auto& weight) { return weight->packing != nullptr; }))
      held = "stored";
    if (is_denoiser && plan.memory.quantize != "none") held = plan.memory.quantize;
    if (opened.trains_weights_of(*network, plan.config)) held = plan.config.train.weights;
    parts[spec.folder] = {{"stored_as", opened.quantised_parts().at(spec.folder)}, {"held_as", held}};
  }
  return parts;
}

Json split_json(const Split& split) {
  return {{"weights", split.weights},     {"adapters", split.adapters},       {"gradients", split.gradients},
          {"optimizer", split.optimizer}, {"activations", split.activations}, {"overhead", split.overhead},
          {"total", split.total()}};
}

Json or_null(const std::optional<int64_t>& value) { return value ? Json(*value) : Json(); }

Json memory_json(const Plan& plan, const OpenedModel& opened) {
  const Forecast& forecast = plan.forecast;
  const MemorySettings& settings = plan.memory;
  Json phases;
  for (const auto& [name, phase] : {std::pair("encoding", &forecast.encoding),
                                    {"update", &forecast.update},
                                    {"sampling", &forecast.sampling},
                                    {"saving", &forecast.saving}}) {
    phases[name] = {{"device", split_json(phase->device)}, {"host", split_json(phase->host)}};
  }
  const DiskUse disk = disk_use(plan, opened);
  return {{"peak_bytes", forecast.update.device.total()},
          {"budget_bytes", or_null(plan.budgets.device)},
          {"host_budget_bytes", or_null(plan.budgets.host)},
          {"fits", plan.refusal.empty()},
          {"plain_peak_bytes", plan.plain_peak},
          {"phases", phases},
          {"levers",
           {{"quantize", settings.quantize},
            {"pass_size", settings.micro_batch},
            {"recompute", settings.checkpointed},
            {"offload_inputs", settings.offload_activations},
            {"stream", settings.swapped},
            {"pin", settings.swapped > 0 && !settings.mapped},
            {"offload_optimizer", settings.optimizer_on_host},
            {"stream_encoders", plan.swap_encoders},
            {"save_in_background", plan.save_in_background},
            {"encode_tile", plan.encode_tile},
            {"sample_tile", plan.decode_tile}}},
          {"disk",
           {{"checkpoints", disk.checkpoints},
            {"exports", disk.exports},
            {"samples", disk.samples},
            {"cache", disk.cache}}},
          {"disk_bytes", disk.checkpoints + disk.exports + disk.samples + disk.cache}};
}

}  // namespace

Json sharding_json(const Family& family) {
  Json exclusions = Json::array();
  for (const auto& [name, reason] : family.exclusions()) exclusions.push_back({{"class", name}, {"reason", reason}});
  return {{"wrap_classes", family.wrap_classes()}, {"exclusions", exclusions}};
}

Json plan_json(const Plan& plan, const OpenedModel& opened, Catalog& catalog, int64_t resumes_at) {
  const Config& config = plan.config;
  const Forecast& forecast = plan.forecast;
  Json blocks = Json::object();
  for (const auto& block : opened.network(Role::denoiser).blocks)
    blocks[block->class_name] = blocks.value(block->class_name, 0) + 1;
  Json tokens = Json::object();
  for (const TextEncoder* encoder : opened.model().text_encoders()) tokens[encoder->folder()] = encoder->length();

  Json report{{"family", config.family.name},
              {"model", opened.info().name},
              {"quantised_parts", quantised_json(plan, opened)},
              {"device", plan.device.get().str()},
              {"precision", name_of(plan.type)},
              {"compile", plan.strategy.name},
              {"adapter", adapter_json(plan)},
              {"prediction", prediction_json(opened.model())},
              {"trained_parameters", plan.work.parameters},
              {"tokens", tokens}};
  report.update(data_json(plan));
  report.update({{"updates", plan.steps},
                 {"updates_per_epoch", plan.order.steps_per_epoch()},
                 {"resumes_at", resumes_at},
                 {"global_batch", plan.images_per_step()},
                 {"batch_size", config.train.batch_size},
                 {"full_pass", std::min(config.train.batch_size, plan.images_per_rank())},
                 {"optimizer", config.optimizer.name},
                 {"scheduler", config.scheduler.name},
                 {"lr",
                  {{"peak", config.rates.peak},
                   {"warmup_steps", plan.warmup},
                   {"final", plan.rate(plan.steps + 1)},
                   {"curve", rate_curve(plan)}}},
                 {"timesteps", plan.timesteps},
                 {"guidance", plan.guidance},
                 {"blocks", blocks},
                 {"flops", forecast.flops},
                 {"output", config.output.dir.string()},
                 {"exports", export_forms(config)}});
  report.update(memory_json(plan, opened));
  report.update(ranks_json(plan));
  report["levers_text"] = memory_settings_text(report);
  report["versions"] = versions(catalog);
  return report;
}

}  // namespace gesso
