#include "report/plan_text.h"

#include <filesystem>
#include <iomanip>

#include "report/time_text.h"
#include "util/text.h"

namespace gesso {
namespace {

bool on_gpu(const Json& plan) { return plan["device"].get<std::string>().starts_with("cuda"); }

std::string data_text(const Json& plan) {
  std::vector<std::string> buckets;
  for (const Json& bucket : plan["buckets"])
    buckets.push_back(concat(bucket["width"], "x", bucket["height"], " (", bucket["samples"], ")"));
  std::string text =
      concat(counted(plan["pictures"], "image"),
             plan["resolutions"].size() > 1 ? concat(" at ", plan["resolutions"].size(), " resolutions") : "", ", ",
             counted(plan["samples"], "sample"), " an epoch");
  if (plan["regularization"] > 0)
    text += concat(", half of them from ", counted(plan["regularization"], "prior preservation image"));
  if (plan["held_out"] > 0) text += concat("; ", plan["held_out"], " for validation");
  if (plan["upscaled"] > 0) text += concat("; ", plan["upscaled"], " enlarged");
  for (const auto& [key, words] : {std::pair("with_inputs", "with input images"),
                                   {"pairs", "with a rejected image"},
                                   {"inpaint_masks", "with an inpainting mask"},
                                   {"random_masks", "with random inpainting masks"}}) {
    if (plan.value(key, 0) > 0) text += concat("; ", plan[key], " ", words);
  }
  std::vector<std::string> folders;
  for (const auto& [name, repeats] : plan["numbered_folders"].items())
    folders.push_back(concat(name, " (", repeats, ")"));
  if (!folders.empty()) text += "\nrepeats from folders' names: " + join_some(folders, 8);
  return text + "\nbuckets: " + join_some(buckets, 8);
}

std::string trained_text(const Json& plan) {
  const Json& adapter = plan["adapter"];
  std::vector<std::string> ranks;
  for (const Json& one : adapter.value("ranks", Json::array()))
    ranks.push_back(
        concat("rank ", one["rank"], ", alpha ", one["alpha"].get<double>(), " in ", counted(one["layers"], "layer")));
  std::string text = adapter.contains("targets") ? "the adapter " + adapter.value("name", "") : "all weights";
  if (adapter.contains("rank"))
    text = concat("a ", adapter.value("name", ""), " of ", ranks.empty() ? "full matrices" : join_some(ranks, 3, "; "));
  if (adapter.contains("frozen_denoiser"))
    text = adapter.contains("side_network") ? "a " + adapter.value("name", "") : "only embeddings";
  text += concat(": ", with_digits(plan["trained_parameters"].get<double>() / 1e6, 5), " million values");
  if (adapter.contains("lr_ratio"))
    text += concat("\nLoRA+: the up matrices at ", adapter["lr_ratio"].get<double>(), " times each rate");
  if (adapter.contains("init_from")) text += "\nstarting from " + adapter.value("init_from", "");
  const auto at = [](double rate, const char* otherwise) { return rate > 0 ? concat("at ", rate) : otherwise; };
  if (adapter.contains("helper")) text += "\nwith the helper " + adapter.value("helper", "");
  for (const Json& word : adapter.value("embeddings", Json::array()))
    text += concat("\nthe new word ", word.value("token", ""), " ", at(word["lr"], "has no rate of the config's"));
  if (adapter.contains("frozen_denoiser")) return text + "\nthe denoiser and the text encoders stay as they are";
  const bool encoders = adapter.value("text_encoder_lr", 0.0) > 0;
  const char* without_rate = encoders ? "stays as it is" : "has no rate of the config's";
  return concat(text, "\nthe denoiser ", at(plan["lr"]["peak"], without_rate), "; text encoders ",
                adapter.contains("text_encoder_lr") ? at(adapter["text_encoder_lr"], "have no rate of the config's")
                                                    : "stay as they are");
}

std::string prediction_text(const Json& plan) {
  const Json& prediction = plan["prediction"];
  return concat(prediction.value("type", ""), prediction["zero_terminal_snr"] == true ? " with zero terminal SNR" : "",
                ", from ", prediction.value("from", ""), "; ", plan.value("timesteps", ""),
                " timesteps; the objective is ", plan.value("objective", ""));
}

std::string captions_text(const Json& plan) {
  const auto count = [&](const char* key) { return plan[key].get<int64_t>(); };
  std::vector<std::string> parts{concat(count("pictures") - count("missing_captions") - count("empty_captions"), " of ",
                                        counted(count("pictures"), "image"))};
  for (const auto& [key, words] : {std::pair("empty_captions", "empty"),
                                   {"missing_captions", "missing"},
                                   {"joined_captions", "with several lines, which are joined"},
                                   {"alternative_captions", "with several lines, of which each use takes one"},
                                   {"first_line_captions", "with several lines, of which only the first is read"}}) {
    if (plan[key] > 0) parts.push_back(concat(plan[key], " ", words));
  }
  const Json& example = plan["example_caption"];
  if (example.is_null()) return join(parts, "; ") + "\nthe encoders get no text";
  return concat(join(parts, "; "), "\nthe encoders get ", to_text(example["text"]), " for ",
                to_text(std::filesystem::path(example.value("picture", "")).filename().string()));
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

std::string phases_table(const Json& plan) {
  const std::string device_name = on_gpu(plan) ? "VRAM" : "device";
  const std::string host_name = on_gpu(plan) ? "RAM" : "host";
  std::ostringstream out;
  out << std::setw(16) << "";
  for (const auto& [part, bytes] : plan["phases"]["update"]["device"].items()) out << std::setw(12) << part;
  for (const auto& [name, phase] : plan["phases"].items()) {
    const std::string label = name == "update" ? std::string("step") : std::string(name);
    for (const auto& [place, split] : phase.items()) {
      // The host always holds a batch or two, which is not worth a row.
      if (split["total"] == 0 || (place == "host" && split["total"] < phase["device"]["total"].get<int64_t>() / 20))
        continue;
      out << '\n'
          << std::left << std::setw(9) << (place == "device" ? label : "") << std::setw(7)
          << (place == "device" ? device_name : host_name) << std::right;
      for (const Json& bytes : split) out << std::setw(12) << (bytes > 0 ? format_bytes(bytes) : "-");
    }
  }
  return out.str();
}

std::string memory_text(const Json& plan) {
  const auto budget = [](const Json& bytes) { return bytes.is_null() ? "not known" : format_bytes(bytes); };
  std::string text = memory_settings_text(plan) + '\n';
  if (plan["plain_peak_bytes"] > plan["peak_bytes"])
    text += concat("without that, a step would take ", format_bytes(plan["plain_peak_bytes"]), '\n');
  return concat(text, on_gpu(plan) ? "the VRAM budget is " : "the budget is ", budget(plan["budget_bytes"]),
                on_gpu(plan) ? ", and the RAM budget " : ", and the host's ", budget(plan["host_budget_bytes"]), '\n',
                phases_table(plan));
}

std::string files_text(const Json& plan) {
  std::vector<std::string> lines;
  for (const auto& [folder, part] : plan["quantised_parts"].items()) {
    const std::string held = part["held_as"];
    lines.push_back(concat(folder, " is stored as ", join(part["stored_as"]), ", and ",
                           held == "stored" ? "its blocks stay so in memory" : "is converted to " + held));
  }
  return join(lines, "\n");
}

std::string disk_text(const Json& plan) {
  std::vector<std::string> parts;
  for (const auto& [name, bytes] : plan["disk"].items()) {
    if (bytes > 0) parts.push_back(concat(name, " ", format_bytes(bytes)));
  }
  return concat("up to ", format_bytes(plan["disk_bytes"]), ": ", join(parts));
}

}  // namespace

std::string memory_settings_text(const Json& plan) {
  const Json& settings = plan["levers"];
  std::vector<std::string> used;
  const auto add = [&](bool condition, const auto&... words) {
    if (condition) used.push_back(concat(words...));
  };
  add(plan["shard_ranks"] > 1, "weights sharded over ", plan["shard_ranks"], " ranks");
  add(settings["quantize"] != "none", "frozen weights in ", settings["quantize"].get<std::string>());
  add(settings["pass_size"] < plan["full_pass"], "micro-batches of ", settings["pass_size"]);
  add(settings["recompute"] > 0, "gradient checkpointing of ", counted(settings["recompute"], "block"),
      settings["selective"] > 0 ? concat(" (", settings["selective"], " selective)") : "");
  add(settings["offload_inputs"], "activation offload");
  add(settings["stream"] > 0, "block swap of ", counted(settings["stream"], "block"), " from ",
      settings["pin"] == true || plan["adapter"]["name"] == "none" ? "RAM" : "disk");
  add(settings["offload_optimizer"], "gradients and optimizer offloaded to RAM");
  add(settings["stream_encoders"], "block swap for the text encoders");
  add(settings["encode_tile"] > 0, "images encoded in tiles");
  add(settings["sample_tile"] > 0, "samples decoded in tiles");
  return used.empty() ? std::string(on_gpu(plan) ? "everything in VRAM" : "everything in memory") : join(used);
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
  const Json& lr = plan["lr"];

  row("Model", word("model"), " on ", word("device"), " in ", word("precision"), ", ", word("compile"));
  row("Files", files_text(plan));
  row("Trains", trained_text(plan));
  row("Predicts", prediction_text(plan));
  row("Data", data_text(plan));
  row("Captions", captions_text(plan));
  row("Masks", plan["masked"] > 0 ? concat(plan["masked"], " of ", counted(plan["pictures"], "image")) : "none");
  row("Excluded", join_some(excluded, 10, "\n"));
  row("Steps", counted(plan["updates"], "step"), " of ", counted(plan["global_batch"], "image"),
      ", in micro-batches of at most ", plan["levers"]["pass_size"], "; an epoch is ",
      counted(plan["updates_per_epoch"], "step"),
      plan["resumes_at"] > 0 ? concat("; ", plan["resumes_at"], " done") : "");
  row("Rate", word("optimizer"), " at ", lr["peak"].get<double>(), ", ", word("scheduler"),
      lr["warmup_steps"] > 0 ? " after " + counted(lr["warmup_steps"], "warm-up step") : "",
      lr["final"] != lr["peak"] ? concat(", ending at ", lr["final"].get<double>()) : "");
  row("Blocks", join(blocks), "; ", with_digits(plan["flops"].get<double>() / 1e12, 4), " TFLOP a step");
  row("Ranks", ranks_text(plan));
  row("Memory", memory_text(plan));
  row("Warning", word("disk_streaming"));
  row("Time", time_text(plan));
  row("Speed", word("advice"));
  row("Output", word("output"), "\nexports in ", word("exports"),
      plan["levers"]["save_in_background"] == true ? "; checkpoints are written while training goes on" : "");
  row("Disk", disk_text(plan));
  return out.str();
}

}  // namespace gesso
