#include "report/plan_json.h"

#include <gesso/prediction.h>
#include <gesso/version.h>

#include "cache/demand.h"
#include "plan/advice.h"
#include "plan/disk.h"
#include "plugins/catalog.h"
#include "report/plan_text.h"
#include "step/batch.h"
#include "trainables/exports.h"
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
  const Options& options = config.adapter.kind.options;
  const std::vector<RankCount>& counts = plan.forecast.work.ranks;
  Json adapter{{"name", config.adapter.kind.name}};
  if (const auto* rank = options.find<int64_t>("rank")) {
    const bool by_file = !config.adapter.init_from.empty() && !counts.empty();
    adapter.update({{"rank", by_file ? counts[0].rank : *rank},
                    {"alpha", by_file ? counts[0].alpha : options.get<double>("alpha")},
                    {"ranks", Json::array()}});
    for (const RankCount& one : counts)
      adapter["ranks"].push_back({{"rank", one.rank}, {"alpha", one.alpha}, {"layers", one.layers}});
  }
  if (config.adapter.lr_ratio != 1) adapter["lr_ratio"] = config.adapter.lr_ratio;
  if (config.trains(Trainable::Kind::adapter)) adapter["targets"] = config.trainables[0].targets;
  if (config.trainable(Role::denoiser) == nullptr) adapter["frozen_denoiser"] = true;
  if (config.trainable(Role::side_network) != nullptr) adapter["side_network"] = true;
  if (!config.adapter.helper.empty()) adapter["helper"] = config.adapter.helper.string();
  for (const Trainable& one : config.trainables) {
    if (one.kind == Trainable::Kind::tokens)
      adapter["embeddings"].push_back({{"token", config.words[one.word].token}, {"lr", one.rate}});
  }
  if (!config.adapter.init_from.empty()) adapter["init_from"] = config.adapter.init_from.string();
  if (const Trainable* encoders = config.trainable(Role::text_encoder)) adapter["text_encoder_lr"] = encoders->rate;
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
  for (int64_t step = 1; step <= std::min(plan.schedule.steps, most_draws); ++step) {
    for (const Draw& draw : plan.data.order.draws_of(step)) {
      const Image& image = plan.data.image(draw);
      const std::string text = use_of(plan.data, draw).caption;
      if (!text.empty() && !image.dataset->regularize) return {{"picture", image.path.string()}, {"text", text}};
      if (draw.position > most_draws) return {};
    }
  }
  return {};
}

/// The rates of evenly spaced steps, from the first to the last.
std::vector<double> rate_curve(const Plan& plan) {
  std::vector<double> rates(std::min<int64_t>(plan.schedule.steps, 200));
  for (int64_t i = 0; i < std::ssize(rates); ++i)
    rates[i] = plan.schedule.rate(1 + i * (plan.schedule.steps - 1) / std::max<int64_t>(1, std::ssize(rates) - 1));
  return rates;
}

Json data_json(const Plan& plan, const ModelInfo& info) {
  Json buckets = Json::array();
  for (const auto& [size, samples] : plan.data.buckets()) {
    buckets.push_back({{"width", size.width}, {"height", size.height}, {"samples", samples}});
  }
  std::set<int64_t> resolutions;
  for (const Dataset& dataset : plan.config.data) {
    for (const int64_t side : dataset.resolutions) resolutions.insert(side);
    if (dataset.resolutions.empty()) resolutions.insert(info.resolution);
  }
  Json excluded = Json::array();
  for (const auto& [path, reason] : plan.data.manifest.excluded)
    excluded.push_back({{"path", path.string()}, {"reason", reason}});
  const auto images = plan.data.manifest.images_once();
  const auto count = [&](const auto& condition) { return std::ranges::count_if(images, condition); };
  const auto with_lines = [&](CaptionRules::Lines rule) {
    return count(
        [&](const Image& p) { return p.dataset->captions.lines == rule && p.caption.find('\n') != std::string::npos; });
  };
  return {{"pictures", images.size()},
          {"resolutions", resolutions},
          {"samples", plan.data.order.samples()},
          {"held_out", plan.data.validation_images()},
          {"regularization", count([](const Image& p) { return p.dataset->regularize; })},
          {"upscaled", count([](const Image& p) {
             return p.bucket.width > p.original.width || p.bucket.height > p.original.height;
           })},
          {"masked", count([](const Image& p) { return p.masked; })},
          {"with_inputs", count([](const Image& p) { return !p.inputs.empty(); })},
          {"pairs", count([](const Image& p) { return p.rejected.has_value(); })},
          {"inpaint_masks", count([](const Image& p) { return p.inpaint_mask.has_value(); })},
          {"random_masks",
           count([&](const Image& p) { return plan.data.input_use == InputRules::inpainting && !p.inpaint_mask; })},
          {"example_caption", example_caption(plan)},
          {"empty_captions", count([](const Image& p) { return p.has_caption && p.caption.empty(); })},
          {"missing_captions", count([](const Image& p) { return !p.has_caption; })},
          {"joined_captions", with_lines(CaptionRules::joined)},
          {"alternative_captions", with_lines(CaptionRules::alternatives)},
          {"first_line_captions", with_lines(CaptionRules::first)},
          {"numbered_folders", plan.data.manifest.numbered_folders},
          {"buckets", buckets},
          {"excluded", excluded}};
}

Json ranks_json(const Plan& plan) {
  const Json declared = sharding_json(*plan.config.family.component)["exclusions"];
  Json exclusions = Json::array();
  for (const std::string& name : plan.execution.sharding.exclude) {
    const auto known = std::ranges::find(declared, Json(name), [](const Json& one) { return one["class"]; });
    exclusions.push_back(known != declared.end() ? *known
                                                 : Json{{"class", name}, {"reason", "distributed.exclude names it"}});
  }
  return {{"ranks", plan.execution.place.ranks},
          {"strategy", plan.execution.sharded() ? "fsdp" : (plan.execution.place.ranks == 1 ? "none" : "ddp")},
          {"shard_ranks", plan.execution.sharding.ranks},
          {"wrap_classes", plan.execution.sharding.wrap},
          {"exclusions", exclusions}};
}

Json quantised_json(const Plan& plan, const OpenedModel& opened) {
  Json parts = Json::object();
  for (const auto& network : opened.networks()) {
    const NetworkSpec& spec = network->spec;
    if (!opened.quantised_parts().contains(spec.folder)) continue;
    const bool is_denoiser = spec.role == Role::denoiser;
    std::string held = name_of(is_denoiser ? plan.execution.type : plan.execution.encoder_type());
    if (std::ranges::any_of(network->weights, [](const auto& weight) { return weight->packing != nullptr; }))
      held = "stored";
    if (is_denoiser && plan.execution.memory.quantize != "none") held = plan.execution.memory.quantize;
    if (!is_frozen(*network, plan.config, opened)) held = plan.config.train.weights;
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
  const Peaks& peaks = plan.forecast.peaks;
  const MemorySettings& settings = plan.execution.memory;
  Json phases;
  for (const auto& [name, phase] : {std::pair("encoding", &peaks.encoding),
                                    {"update", &peaks.step},
                                    {"sampling", &peaks.sampling},
                                    {"saving", &peaks.saving}}) {
    phases[name] = {{"device", split_json(phase->device)}, {"host", split_json(phase->host)}};
  }
  const DiskUse disk = disk_use(plan, opened);
  return {{"peak_bytes", peaks.step.device.total()},
          {"budget_bytes", or_null(plan.execution.budgets.device)},
          {"host_budget_bytes", or_null(plan.execution.budgets.host)},
          {"fits", plan.forecast.refusal.empty()},
          {"plain_peak_bytes", plan.forecast.plain_peak},
          {"phases", phases},
          {"levers",
           {{"quantize", settings.quantize},
            {"pass_size", settings.micro_batch},
            {"recompute", settings.checkpointed},
            {"selective", settings.selective},
            {"ample", settings.ample},
            {"offload_inputs", settings.offload_activations},
            {"stream", settings.swapped},
            {"pin", settings.swapped > 0 && !settings.mapped},
            {"offload_optimizer", settings.optimizer_on_host},
            {"stream_encoders", plan.execution.swap_encoders},
            {"save_in_background", plan.execution.save_in_background},
            {"encode_tile", plan.execution.encode_tile},
            {"sample_tile", plan.execution.decode_tile}}},
          {"disk",
           {{"checkpoints", disk.checkpoints},
            {"exports", disk.exports},
            {"samples", disk.samples},
            {"cache", disk.cache}}},
          {"disk_bytes", disk.checkpoints + disk.exports + disk.samples + disk.cache}};
}

Json time_json(const Plan& plan, const OpenedModel& opened, int64_t resumes_at) {
  const RunTime time = run_time(plan, opened);
  const double done = static_cast<double>(resumes_at) / static_cast<double>(plan.schedule.steps);
  return {{"seconds_per_update", time.step},
          {"seconds", time.total()},
          {"seconds_left", resumes_at == 0 ? time.total() : (done >= 1 ? 0 : time.left_after(done))},
          {"seconds_in",
           {{"starting", time.starting},
            {"encoding", time.encoding},
            {"updates", time.steps},
            {"validation", time.validation},
            {"sampling", time.sampling},
            {"saving", time.saving}}},
          {"timing", time.measured ? "measured" : "calculated"},
          {"advice", join(faster_settings(plan, opened, time), "\n")},
          {"disk_streaming", disk_streaming(plan, opened)}};
}

}  // namespace

Json sharding_json(const Family& family) {
  Json exclusions = Json::array();
  for (const auto& [name, reason] : family.exclusions()) exclusions.push_back({{"class", name}, {"reason", reason}});
  return {{"wrap_classes", family.wrap_classes()}, {"exclusions", exclusions}};
}

Json plan_json(const Plan& plan, const OpenedModel& opened, Catalog& catalog, int64_t resumes_at) {
  const Config& config = plan.config;
  const Peaks& peaks = plan.forecast.peaks;
  Json blocks = Json::object();
  for (const auto& block : opened.network(Role::denoiser).blocks)
    blocks[block->class_name] = blocks.value(block->class_name, 0) + 1;
  Json tokens = Json::object();
  for (const TextEncoder* encoder : opened.model().text_encoders()) tokens[encoder->folder()] = encoder->length();
  const std::string device_name = plan.execution.device.name();

  Json report{{"family", config.family.name},
              {"model", opened.info().name},
              {"quantised_parts", quantised_json(plan, opened)},
              {"device", plan.execution.device.get().str()},
              {"device_name", device_name.empty() ? Json() : Json(device_name)},
              {"precision", name_of(plan.execution.type)},
              {"compile", plan.execution.strategy.name},
              {"adapter", adapter_json(plan)},
              {"prediction", prediction_json(opened.model())},
              {"trained_parameters", plan.forecast.work.parameters},
              {"tokens", tokens}};
  report.update(data_json(plan, opened.info()));
  report.update({{"updates", plan.schedule.steps},
                 {"updates_per_epoch", plan.schedule.steps_per_epoch},
                 {"resumes_at", resumes_at},
                 {"global_batch", plan.data.images_per_step()},
                 {"batch_size", config.train.batch_size},
                 {"full_pass", std::min(config.train.batch_size, plan.images_per_rank())},
                 {"optimizer", config.optimizer.name},
                 {"scheduler", config.scheduler.name},
                 {"lr",
                  {{"peak", config.rates.peak},
                   {"warmup_steps", plan.schedule.warmup},
                   {"final", plan.schedule.rate(plan.schedule.steps + 1)},
                   {"curve", rate_curve(plan)}}},
                 {"objective", config.objective.kind.name},
                 {"timesteps", timesteps_for(config.objective, opened.info())},
                 {"guidance", guidance_for(config.objective, opened.info())},
                 {"blocks", blocks},
                 {"flops", peaks.flops},
                 {"output", config.output.dir.string()},
                 {"exports", describe_exports(config)}});
  report.update(memory_json(plan, opened));
  report.update(time_json(plan, opened, resumes_at));
  report.update(ranks_json(plan));
  report["levers_text"] = memory_settings_text(report);
  report["versions"] = versions(catalog);
  return report;
}

}  // namespace gesso
