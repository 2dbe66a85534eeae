#include "report/plan_report.h"

#include <gesso/version.h>

#include <iomanip>

#include "plugins/catalog.h"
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

Json adapter_json(const Config& config) {
  Json adapter{{"name", config.adapter ? config.adapter->name : "none"}};
  if (config.adapter)
    adapter.update(
        {{"rank", config.adapter->rank}, {"alpha", config.adapter->alpha}, {"targets", config.adapter->targets}});
  if (config.train_text_encoders) adapter["text_encoder_lr"] = config.rates.text_encoder_peak;
  return adapter;
}

std::string export_forms(const Config& config) {
  if (!config.adapter) return config.output.single_file ? "a diffusers folder and a single file" : "a diffusers folder";
  return config.adapter->name == "lora" ? "kohya's and diffusers' form"
                                        : "kohya's form only, because diffusers cannot load a " + config.adapter->name;
}

/// The rates of evenly spaced updates, from the first to the last.
std::vector<double> rate_curve(const Plan& plan) {
  std::vector<double> rates(std::min<int64_t>(plan.updates, 200));
  for (int64_t i = 0; i < std::ssize(rates); ++i)
    rates[i] = plan.rate(1 + i * (plan.updates - 1) / std::max<int64_t>(1, std::ssize(rates) - 1));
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
  const auto count = [&](const auto& condition) { return std::ranges::count_if(plan.manifest.pictures, condition); };
  const auto with_lines = [&](CaptionRules::Lines rule) {
    return count([&](const Picture& p) {
      return p.dataset->captions.lines == rule && p.caption.find('\n') != std::string::npos;
    });
  };
  return {{"pictures", plan.manifest.pictures.size()},
          {"samples", plan.order.samples()},
          {"held_out", plan.held_out()},
          {"regularization", count([](const Picture& p) { return p.dataset->regularize; })},
          {"upscaled", count([](const Picture& p) {
             return p.bucket.width > p.original.width || p.bucket.height > p.original.height;
           })},
          {"empty_captions", count([](const Picture& p) { return p.has_caption && p.caption.empty(); })},
          {"missing_captions", count([](const Picture& p) { return !p.has_caption; })},
          {"joined_captions", with_lines(CaptionRules::joined)},
          {"alternative_captions", with_lines(CaptionRules::alternatives)},
          {"first_line_captions", with_lines(CaptionRules::first)},
          {"numbered_folders", plan.manifest.numbered_folders},
          {"buckets", buckets},
          {"excluded", excluded}};
}

std::string data_text(const Json& plan) {
  std::vector<std::string> buckets;
  for (const Json& bucket : plan["buckets"])
    buckets.push_back(concat(bucket["width"], "x", bucket["height"], " (", bucket["samples"], ")"));
  std::string text =
      concat(counted(plan["pictures"], "picture"), ", ", counted(plan["samples"], "sample"), " an epoch");
  if (plan["regularization"] > 0)
    text += concat(", half of them from ", counted(plan["regularization"], "regularisation picture"));
  if (plan["held_out"] > 0) text += concat("; ", plan["held_out"], " held out");
  if (plan["upscaled"] > 0) text += concat("; ", plan["upscaled"], " enlarged");
  std::vector<std::string> folders;
  for (const auto& [name, repeats] : plan["numbered_folders"].items())
    folders.push_back(concat(name, " (", repeats, ")"));
  if (!folders.empty()) text += "\nrepeats from folders' names: " + join_some(folders, 8);
  return text + "\nbuckets: " + join_some(buckets, 8);
}

std::string captions_text(const Json& plan) {
  std::vector<std::string> parts;
  for (const auto& [key, words] : {std::pair("empty_captions", "empty"),
                                   {"missing_captions", "missing"},
                                   {"joined_captions", "with several lines, which are joined"},
                                   {"alternative_captions", "with several lines, of which each use takes one"},
                                   {"first_line_captions", "with several lines, of which only the first is read"}}) {
    if (plan[key] > 0) parts.push_back(concat(plan[key], " ", words));
  }
  return join(parts, "; ");
}

}  // namespace

Json sharding_json(const Family& family) {
  Json exclusions = Json::array();
  for (const auto& [name, reason] : family.exclusions()) exclusions.push_back({{"class", name}, {"reason", reason}});
  return {{"wrap_classes", family.wrap_classes()}, {"exclusions", exclusions}};
}

namespace {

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

std::string ranks_text(const Json& plan) {
  if (plan["strategy"] != "fsdp")
    return plan["ranks"] > 1 ? concat(plan["ranks"], " under DDP; memory is for each") : "";
  std::vector<std::string> whole;
  for (const Json& exclusion : plan["exclusions"]) whole.push_back(exclusion["class"]);
  return concat(plan["ranks"], " under FSDP",
                plan["shard_ranks"] < plan["ranks"] ? concat(", in groups of ", plan["shard_ranks"]) : "",
                "; memory is for each\nwraps ", plan["wrap_classes"].empty() ? "nothing" : join(plan["wrap_classes"]),
                whole.empty() ? "" : "; keeps " + join(whole) + " whole");
}

}  // namespace

Json plan_json(const Plan& plan, const Pipeline& pipeline, Catalog& catalog, int64_t resumes_at) {
  const Config& config = plan.config;
  const Forecast& forecast = plan.forecast;
  Json blocks = Json::object();
  for (const auto& block : pipeline.network(Role::denoiser).blocks)
    blocks[block->class_name] = blocks.value(block->class_name, 0) + 1;
  Json tokens = Json::object();
  for (const TextEncoder* encoder : pipeline.model().text_encoders()) tokens[encoder->folder()] = encoder->length();

  Json report{{"family", config.family.name},
              {"model", pipeline.info().name},
              {"device", plan.device.get().str()},
              {"precision", name_of(plan.type)},
              {"compile", plan.strategy.name},
              {"adapter", adapter_json(config)},
              {"trained_parameters", plan.work.parameters},
              {"tokens", tokens}};
  report.update(data_json(plan));
  report.update({{"updates", plan.updates},
                 {"updates_per_epoch", plan.order.updates_per_epoch()},
                 {"resumes_at", resumes_at},
                 {"global_batch", plan.global_batch},
                 {"batch_size", config.train.batch_size},
                 {"full_pass", std::min(config.train.batch_size, plan.pictures_per_rank())},
                 {"optimizer", config.optimizer.name},
                 {"scheduler", config.scheduler.name},
                 {"lr",
                  {{"peak", config.rates.peak},
                   {"warmup_steps", plan.warmup},
                   {"final", plan.rate(plan.updates + 1)},
                   {"curve", rate_curve(plan)}}},
                 {"timesteps", plan.timesteps},
                 {"guidance", plan.guidance},
                 {"blocks", blocks},
                 {"flops", forecast.flops},
                 {"output", config.output.dir.string()},
                 {"exports", export_forms(config)}});
  report.update(memory_json(plan, pipeline));
  report.update(ranks_json(plan));
  report["levers_text"] = levers_text(report);
  report["versions"] = versions(catalog);
  return report;
}

std::string plan_text(const Json& plan) {
  constexpr int label_width = 10;
  const auto word = [&](const char* key) { return plan[key].get<std::string>(); };
  std::ostringstream out;
  const auto row = [&](const char* label, const auto&... parts) {
    std::istringstream lines(concat(parts...));
    for (std::string line; std::getline(lines, line); label = "")
      out << std::left << std::setw(label_width) << label << line << '\n';
  };

  std::vector<std::string> excluded;
  for (const Json& file : plan["excluded"])
    excluded.push_back(file["path"].get<std::string>() + ": " + file["reason"].get<std::string>());
  std::vector<std::string> blocks;
  for (const auto& [name, count] : plan["blocks"].items()) blocks.push_back(concat(count, " ", name));
  const Json& adapter = plan["adapter"];
  const Json& lr = plan["lr"];

  row("Model", word("model"), " on ", word("device"), " in ", word("precision"), ", ", word("compile"));
  row("Trains",
      adapter.contains("rank") ? concat("a ", adapter.value("name", ""), " of rank ", adapter["rank"], ", alpha ",
                                        adapter["alpha"].get<double>())
                               : "all weights",
      adapter.contains("text_encoder_lr") ? ", text encoders included" : "", ": ",
      with_digits(plan["trained_parameters"].get<double>() / 1e6, 5), " million values");
  row("Data", data_text(plan));
  row("Captions", captions_text(plan));
  row("Excluded", join_some(excluded, 10, "\n"));
  row("Steps", counted(plan["updates"], "update"), " of ", counted(plan["global_batch"], "picture"), ", at most ",
      plan["levers"]["pass_size"], " a pass; an epoch is ", counted(plan["updates_per_epoch"], "update"),
      plan["resumes_at"] > 0 ? concat("; ", plan["resumes_at"], " done") : "");
  row("Rate", word("optimizer"), " at ", lr["peak"].get<double>(), ", ", word("scheduler"),
      lr["warmup_steps"] > 0 ? " after " + counted(lr["warmup_steps"], "warm-up update") : "",
      lr["final"] != lr["peak"] ? concat(", ending at ", lr["final"].get<double>()) : "");
  row("Blocks", join(blocks), "; ", with_digits(plan["flops"].get<double>() / 1e12, 4), " TFLOP an update");
  row("Ranks", ranks_text(plan));
  row("Memory", memory_text(plan));
  row("Output", word("output"), "\nexports in ", word("exports"),
      plan["levers"]["save_in_background"] == true ? "; checkpoints are written while training goes on" : "");
  row("Disk", disk_text(plan));
  return out.str();
}

}  // namespace gesso
