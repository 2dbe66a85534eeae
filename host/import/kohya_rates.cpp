// What kohya trains and at which rates: the optimizer and the schedule.

#include "import/kohya.h"
#include "util/text.h"

namespace gesso::import {
namespace {

constexpr const char* sets_its_rate = "with relative_step the optimizer sets its own rate";

/// The denoiser, or the text encoders.
struct Group {
  bool trained;
  Setting choice;  ///< which decided that
  Setting rate;
};

struct Groups {
  Group denoiser, encoders;
};

double first_of(const Setting& rate) { return rate.numbers()[0]; }

/// To the scripts, a rate of 0 leaves its group as it is.
Group at_rate(const Setting& own, const Setting& general) {
  const Setting rate = own.has_value() ? own : general;
  return {.trained = first_of(rate) != 0, .choice = rate, .rate = rate};
}

void freeze_if(const Setting& flag, Group& group) {
  if (flag.flag()) group = {.trained = false, .choice = flag, .rate = group.rate};
}

/// The GUI passes on no rate that is 0 or blank. If the other group has one, it turns this group off.
Group in_gui(const Setting& own, const Setting& other, const Setting& general) {
  if (own.is_on() || (own.has_value() && !own.key().scope.empty())) return at_rate(own, general);
  if (other.is_on() && other.key().scope.empty()) return {.trained = false, .choice = own, .rate = general};
  own.not_needed("with neither group's rate set, the GUI trains both at learning_rate");
  return at_rate(general, general);
}

Groups groups_of_adapter(const Import& out, const KohyaJob& job) {
  const Keys& args = job.args;
  const Setting general = args["learning_rate"];
  const Setting unet = args["unet_lr"];
  const Setting text = args["text_encoder_lr"];
  Groups groups = job.from_gui ? Groups{in_gui(unet, text, general), in_gui(text, unet, general)}
                               : Groups{at_rate(unet, general), at_rate(text, general)};
  const Setting unet_only = args["network_train_unet_only"];
  if (groups.encoders.trained) groups.encoders.choice = unet_only;
  if (out.model().value("cache_freezes_encoders", false))
    freeze_if(kohya_argument(out, args, "cache_text_encoder_outputs"), groups.encoders);
  freeze_if(unet_only, groups.encoders);
  freeze_if(args["network_train_text_encoder_only"], groups.denoiser);
  if (groups.encoders.trained && !out.model().value("has_clip", true)) {
    if (!groups.denoiser.trained) fail("It trains only the text encoder, and Gesso does not train this model's.");
    (text.stated() ? text : unet_only).unsupported("kohya adapts this model's text encoder too, and Gesso does not");
    groups.encoders.trained = false;
  }

  // With one CLIP, the second rate is T5's.
  const std::vector<double> listed = text.has_value() ? text.numbers() : std::vector<double>();
  if (listed.size() > 1 && listed[0] != listed[1] && out.model().value("clips", 1) > 1 && !unet_only.flag())
    text.unsupported("Gesso has one rate for all text encoders, and takes the first");
  args.dismiss("learning_rate_te* train_text_encoder " + out.model().value("part_rates", ""),
               "only the scripts that train a whole model read it");
  return groups;
}

/// With one CLIP encoder, the DreamBooth script trains it unless it is stopped, and the other only when asked.
Group only_encoder(const Import& out, const KohyaJob& job) {
  const Keys& args = job.args;
  const bool dreambooth = out.model_shows("dreambooth");
  const Setting choice = args[dreambooth ? "stop_text_encoder_training" : "train_text_encoder"];
  const bool stopped = dreambooth && choice.has_value() && choice.number() <= (job.from_gui ? -1 : 0);
  Group group = at_rate(args["learning_rate_te"], args["learning_rate"]);
  group.trained = group.trained && (dreambooth ? !stopped : choice.flag());
  if (group.trained || first_of(group.rate) != 0) group.choice = choice;
  if (dreambooth && group.trained && choice.is_on()) choice.unsupported("Gesso trains text encoders to the end");
  if (dreambooth) args.dismiss("train_text_encoder", "the DreamBooth script does not read it");
  if (!group.trained) args.dismiss("learning_rate_te", "text encoders are not trained");
  return group;
}

void report_part_rates(const Import& out, const Keys& args) {
  for (const std::string& name : split(out.model().value("part_rates", ""), " ")) {
    const Setting rate = args[name];
    if (name == out.model().value("frozen_part", "")) {
      rate.has_value() && !rate.is_on() ? rate.not_needed("Gesso leaves that part as it is too")
                                        : rate.unsupported("kohya trains that part too, and Gesso leaves it as it is");
    } else if (rate.has_value()) {
      rate.number() == args["learning_rate"].number() ? rate.not_needed("it is the same as learning_rate")
                                                      : rate.unsupported("Gesso trains the whole denoiser at one rate");
    }
  }
}

Groups groups_of_whole_model(const Import& out, const KohyaJob& job) {
  const Keys& args = job.args;
  const Setting general = args["learning_rate"];
  report_part_rates(out, args);
  if (out.model().contains("dreambooth")) return {at_rate(general, general), only_encoder(out, job)};
  const Setting first = args["learning_rate_te1"];
  const Setting second = args["learning_rate_te2"];
  const Setting flag = args["train_text_encoder"];
  // The GUI's DreamBooth tab has no such box, and goes by the rates.
  const bool by_rates = job.from_gui && !flag.has_value() && out.model().value("gui_trains_by_rates", false);
  const Setting choice = by_rates ? (first.is_on() ? first : second) : flag;
  if (!choice.is_on() || out.model().value("clips", 1) < 2) {
    args.dismiss("learning_rate_te* train_text_encoder", "text encoders are not trained");
    return {at_rate(general, general), {.trained = false, .choice = choice, .rate = general}};
  }
  const Group one = at_rate(first, general);
  const Group two = at_rate(second, general);
  Group both = one.trained ? one : two;
  if (both.trained) both.choice = choice;
  if (first_of(one.rate) != first_of(two.rate)) {
    const Setting odd = !one.trained || !second.has_value() ? first : second;
    odd.unsupported(concat("Gesso trains both CLIP encoders or neither, and trains both at ", first_of(both.rate)));
  }
  for (const Setting& setting : {first, second, flag}) {
    if (setting.has_value()) Import::credit("adapter.text_encoders", setting);
  }
  return {at_rate(general, general), both};
}

Groups groups_of(Import& out, const KohyaJob& job) {
  if (job.method == KohyaJob::adapter) return groups_of_adapter(out, job);
  if (job.method == KohyaJob::whole_model) return groups_of_whole_model(out, job);
  const Setting rate = job.args["learning_rate"];
  job.args.dismiss("learning_rate_te* train_text_encoder stop_text_encoder_training*", "text encoders are not trained");
  return {at_rate(rate, rate), {.trained = false, .choice = out.defaults("")["train_text_encoder"], .rate = rate}};
}

void import_optimizer(Import& out, const Keys& args, const Groups& groups) {
  const auto& [denoiser, encoders] = groups;
  if (!denoiser.trained && !encoders.trained) {
    fail("It trains nothing: ", denoiser.choice.key().label(), " leaves the denoiser as it is, and ",
         encoders.choice.key().label(), " the text encoders. Change one.");
  }
  out.set("adapter.text_encoders", encoders.trained, encoders.choice);
  if (!encoders.trained) args["text_encoder_lr"].not_needed("text encoders are not trained");
  if (!denoiser.trained) args["unet_lr"].not_needed("the denoiser is not trained");

  Setting name = args["optimizer_type optimizer"];
  for (const auto& [flag, meaning] : {std::pair("use_8bit_adam", "AdamW8bit"), {"use_lion_optimizer", "Lion"}}) {
    if (args[flag].flag()) (name = args[flag]).key().value = meaning;
  }
  SourceKey zero{.value = 0};
  out.set_optimizer(name, denoiser.trained ? denoiser.rate : Setting(zero),
                    [&](const Keys& defaults) { return inner_keys(defaults, args["optimizer_args"], "optimizer"); });
  if (out.value("optimizer.lr").is_null()) {
    if (!denoiser.trained) {
      (denoiser.choice.stated() ? denoiser.choice : encoders.rate)
          .unsupported("with relative_step there is no rate to set to 0, so Gesso trains the denoiser too");
    }
    encoders.rate.not_needed(sets_its_rate);
    return args["learning_rate"].not_needed(sets_its_rate);
  }
  if (!denoiser.trained) out.set("optimizer.lr", 0.0, denoiser.choice, "only the text encoders learn");
  if (encoders.trained) out.set("optimizer.text_encoder_lr", first_of(encoders.rate), encoders.rate);
  args["learning_rate"].not_needed("every group has a rate of its own");
}

/// A group's own ratio wins over the general one, unless it is 0.
void import_lr_ratio(Import& out, const Keys& network) {
  const Setting general = network["loraplus_lr_ratio"];
  std::vector<Setting> ratios;
  const auto add = [&](const Setting& own, bool trained) {
    trained ? void(ratios.push_back(own.is_on() ? own : general)) : own.not_needed("that part is not trained");
  };
  add(network["loraplus_unet_lr_ratio"], out.value("optimizer.lr") != 0);
  add(network["loraplus_text_encoder_lr_ratio"], out.value("adapter.text_encoders") == true);
  const auto factor = [](const Setting& ratio) { return ratio.is_on() ? ratio.number() : 1; };
  const Setting &first = ratios.front(), &last = ratios.back();
  const bool used = copy_lr_ratio(out, first);
  if (factor(first) != factor(last)) {
    (last.is_on() ? last : first).unsupported("Gesso has one ratio for all that is trained, and takes the denoiser's");
  } else {
    used ? Import::credit("adapter.lr_ratio", last) : last.not_needed("there is no LoRA+");
  }
  if (general.is_on()) general.not_needed("every group has a ratio of its own");
}

void import_warmup(Import& out, const Keys& args) {
  if (const Setting warmup = args["lr_warmup_steps"]; warmup.is_on()) {
    const bool share = warmup.number() < 1;
    const bool several = out.value("distributed.nproc") > 1;
    out.copy(share ? "scheduler.warmup_share" : "scheduler.warmup_steps", warmup);
    if (several && !share) warmup.settle(Fate::carried, "kohya divides it by the number of GPUs, and Gesso does not");
  } else if (const Setting percent = args["lr_warmup"]; percent.is_on()) {
    out.set("scheduler.warmup_share", percent.number() / 100, percent);
  }
}

/// For the schedules that fall to a floor.
void import_fall(Import& out, const Keys& args) {
  if (const Setting decay = args["lr_decay_steps"]; out.value("scheduler.name") == "warmup_stable_decay") {
    const Json length = decay.number() < 1 ? Json(1) : out.value("train.steps");
    length.is_null() ? decay.unsupported("with a length in epochs, give scheduler.decay_share yourself")
                     : out.set("scheduler.decay_share", decay.number() / length.get<double>(), decay);
  }
  if (const Setting cycles = args["lr_scheduler_num_cycles"]; cycles.number() > 1)
    cycles.unsupported("with this schedule Gesso's rate falls once");
  const Setting floor = args["lr_scheduler_min_lr_ratio"];
  if (const Json peak = out.value("optimizer.lr"); floor.is_on() && peak.is_number()) {
    peak > 0 ? out.set("scheduler.final_lr", floor.number() * peak.get<double>(), floor)
             : floor.unsupported("Gesso's floor is the denoiser's, so the text encoders' rate falls to 0");
  }
}

void import_schedule(Import& out, const KohyaJob& job) {
  const Keys& args = job.args;
  if (matches("*schedulefree", args["optimizer_type optimizer"].word()) && out.value("optimizer.name") != "adamw")
    return args.dismiss("lr_scheduler* lr_warmup* lr_decay_steps", "kohya gives this optimizer no schedule");
  const Setting name = args["lr_scheduler"];
  copy_schedule(out, name);
  import_warmup(out, args);
  if (name.word() == "cosine_with_restarts") {
    const Setting cycles = args["lr_scheduler_num_cycles"];
    const Setting source = job.from_gui && !cycles.stated() && args["epoch"].is_on() ? args["epoch"] : cycles;
    out.set("scheduler.cycles", std::max<int64_t>(1, source.integer()), source);
  }
  if (name.word() == "polynomial")
    out.set("scheduler.power", args["lr_scheduler_power"].number(), args["lr_scheduler_power"]);
  if (matches("*min_lr warmup_stable_decay", name.word())) import_fall(out, args);
}

}  // namespace

void import_kohya_rates(Import& out, const KohyaJob& job, const Keys& network) {
  import_optimizer(out, job.args, groups_of(out, job));
  import_lr_ratio(out, network);
  import_schedule(out, job);
}

}  // namespace gesso::import
