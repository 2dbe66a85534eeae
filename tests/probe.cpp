// Shows the tests what the host computes on the way, by calling the same code as `gesso train`.
//
//   tokenize clip|t5|bytes FOLDER LENGTH   from a JSON list of texts on standard input to their ids
//   tensors plan CONFIG ...                the tensors that the model asks for: folder, name and shape
//   saved plan CONFIG ...                  the bytes that a forward pass keeps for backward
//   uses plan CONFIG ...                   a JSON line for each use of a picture: its caption, crop and flip
//   decode plan CONFIG ...                 the seconds that it takes to turn all pictures into tensors
//   single-file FILE plan CONFIG ...       the model in its original layout
//   steps FILE plan CONFIG ...             replaces the values and gradients in FILE by the optimizer's results
//   batches FILE plan CONFIG ...           each picture's encoding, and every pass of the run
//   gradients FILE plan CONFIG ...         the same, and the first update's predictions, loss and gradients

#include <gesso/tokenizer.h>

#include <iostream>

#include "checkpoint/model_export.h"
#include "cli/commands.h"
#include "data/encoding.h"
#include "data/pixels.h"
#include "files/safetensors.h"
#include "memory/transfer.h"
#include "model/layouts.h"
#include "report/progress.h"
#include "train/kernels.h"
#include "train/learner.h"
#include "train/objective.h"
#include "util/errors.h"

namespace {

using namespace gesso;

void tokenize(const std::string& kind, const fs::path& folder, int64_t length) {
  const std::map<std::string, Tokenizer (*)(Tokenizer::Folder)> kinds{
      {"clip", Tokenizer::clip}, {"t5", Tokenizer::t5}, {"bytes", Tokenizer::byte_level}};
  const Tokenizer tokenizer = kinds.at(kind)([&] { return folder; });
  Json ids = Json::array();
  for (const Json& text : Json::parse(std::cin)) ids.push_back(tokenizer(text, length).ids);
  std::cout << ids << '\n';
}

void list_tensors(const Pipeline& pipeline) {
  for (const auto& network : pipeline.networks()) {
    for (const auto& weight : network->weights) {
      for (const auto& [name, shape] : weight->stored)
        std::cout << network->spec.folder << '\t' << name << '\t' << Json(shape) << '\n';
    }
  }
}

void add_all(TensorMap& dump, const std::string& prefix, const TensorMap& tensors) {
  for (const auto& [name, tensor] : tensors) dump[concat(prefix, "/", name)] = moved_to_host(tensor.detach());
}

void add_pictures(TensorMap& dump, const Plan& plan, const Model& model, const Encoded& encoded) {
  for (size_t i = 0; i < plan.manifest.pictures.size(); ++i) {
    const Picture& picture = plan.manifest.pictures[i];
    const Use use = use_of(plan, {.picture = i});
    TensorMap tensors = encoded.text(use.caption);
    tensors.merge(encoded.latents(picture, use.framing));
    tensors["pixels"] = read_pixels(picture, use.framing).colours;
    for (const TextEncoder* encoder : model.text_encoders())
      tensors[encoder->folder()] = at::tensor(encoder->tokenize(use.caption).ids);
    add_all(dump, "pictures/" + picture.path.filename().string(), tensors);
  }
}

std::vector<Batch> add_update(TensorMap& dump, const Plan& plan, const Model& model, const Encoded& encoded,
                              int64_t step) {
  std::vector<Batch> batches;
  for (const Draws& pass : plan.order.passes(plan.order.update(step), plan.levers.pass_size)) {
    const Batch batch = draw_batch(plan, model, encoded, pass);
    TensorMap tensors = batch.conditioning;
    tensors.insert({{"latents", batch.latents}, {"noise", batch.noise}, {"time", batch.levels.select(1, time_column)}});
    Shape pictures;
    for (const Draw& draw : pass) pictures.push_back(static_cast<int64_t>(draw.picture));
    tensors["pictures"] = at::tensor(pictures);
    add_all(dump, concat("updates/", step, "/", batches.size()), tensors);
    batches.push_back(batch.to(plan.device.get()));
  }
  return batches;
}

void add_gradients(TensorMap& dump, const Plan& plan, const Pipeline& pipeline, const std::vector<Batch>& batches) {
  Learner learner(plan, pipeline, plan.device.get());
  const TensorMap trained = learner.updater().values();
  add_all(dump, "initial", trained);
  for (const auto& weight : pipeline.network(Role::denoiser).weights) {
    if (weight->format != Format::plain) add_all(dump, "widened", parts_of(*weight, Weight(weight).get()));
  }
  // A fresh adapter changes nothing, and half of its gradients are zero.
  at::manual_seed(0);
  for (const auto& [name, tensor] : plan.config.adapter ? trained : TensorMap()) {
    tensor.add_(0.1 * at::randn(tensor.sizes()).to(tensor.device()));
  }
  add_all(dump, "weights", trained);

  const double share = 1 / static_cast<double>(plan.order.update(1).size());
  Tensors losses;
  for (const Batch& batch : batches) {
    dump[concat("updates/1/", losses.size(), "/prediction")] = predict(pipeline.model(), batch, "l2").value.detach();
    losses.push_back(learner.accumulate(batch, share, {}));
  }
  dump["loss"] = at::stack(losses).sum() * share;
  add_all(dump, "gradients", learner.updater().gradients());
}

/// Each of the file's "values/NAME" has a stack of "gradients/NAME". Names that start with "text" get that group's
/// rate.
TensorMap follow_gradients(const Config& config, const fs::path& file) {
  const TensorMap given = Safetensors(file).tensors();
  const Device device(config.train.device);
  device.activate();
  std::vector<Trained> trained;
  for (const auto& [key, value] : given) {
    const std::string name = key.substr(key.find('/') + 1);
    if (!key.starts_with("values/")) continue;
    const Tensor own = to_device(value, device.get());
    trained.push_back({.name = name,
                       .value = own,
                       .leaf = own.detach().requires_grad_(),
                       .in_text_encoder = name.starts_with("text")});
  }
  Updater updater(config, trained, {.device = device.get()});
  Counters counters;
  Tensors seconds;
  for (int64_t step = 0; step < config.train.length.steps; ++step) {
    for (const Trained& one : trained) {
      const Tensor& stack = given.at("gradients/" + one.name);
      one.leaf.mutable_grad() = to_device(stack[step % stack.size(0)], device.get());
    }
    const double share = step < config.rates.warmup_steps
                             ? static_cast<double>(step) / static_cast<double>(*config.rates.warmup_steps)
                             : 1;
    const Tensors held = [&] {  // freeing them is no part of the step
      Tensors gradients;
      for (const Trained& one : trained) gradients.push_back(one.leaf.grad());
      return gradients;
    }();
    device.synchronize();
    const Stopwatch watch;
    updater.step(1, {share * config.rates.peak, share * config.rates.text_encoder_peak}, counters);
    device.synchronize();
    seconds.push_back(at::scalar_tensor(watch.seconds()));
  }
  TensorMap dump{{"seconds", at::stack(seconds)}};
  add_all(dump, "values", updater.values());
  updater.with_weights(Weights::plain, [&] { add_all(dump, "used", updater.values()); });
  if (config.train.ema_decay > 0) updater.with_weights(Weights::ema, [&] { add_all(dump, "ema", updater.values()); });
  return dump;
}

void print_saved_bytes(const Plan& plan, const Pipeline& pipeline, const Encoded& encoded) {
  const Learner learner(plan, pipeline, plan.device.get());
  const auto live_bytes = [&] {
    plan.device.restart_peak();
    return plan.device.peak_bytes();
  };
  const int64_t before = live_bytes();
  const Prediction kept = predict(
      pipeline.model(), draw_batch(plan, pipeline.model(), encoded, plan.order.update(1)).to(plan.device.get()), "l2");
  std::cout << live_bytes() - before << '\n';
}

void print_uses(const Plan& plan) {
  for (int64_t step = 1; step <= plan.updates; ++step) {
    for (const Draw& draw : plan.order.update(step)) {
      const Use use = use_of(plan, draw);
      const fs::path& path = plan.manifest.pictures[draw.picture].path;
      std::cout << to_text({{"name", path.filename().string()},
                            {"caption", use.caption},
                            {"cut", {use.framing.cut.width, use.framing.cut.height}},
                            {"mirrored", use.framing.mirrored}})
                << '\n';
    }
  }
}

void print_decoding_seconds(const Plan& plan) {
  const Stopwatch watch;
  for (const Picture& picture : plan.manifest.pictures) read_pixels(picture, frame(picture.original, picture.bucket));
  std::cout << watch.seconds() << '\n';
}

void run(int count, char** words) {
  const std::string command = count > 3 ? words[1] : "";
  if (command == "tokenize" && count == 5) return tokenize(words[2], words[3], std::stoll(words[4]));

  const int skipped = std::set<std::string>{"tensors", "saved", "uses", "decode"}.contains(command) ? 1 : 2;
  const Arguments arguments = parse_arguments(count - skipped, words + skipped).value();
  Catalog catalog(arguments.plugins, arguments.plugin_folders);
  const Config config = config_from(arguments, catalog, Need::training);
  if (command == "steps") return void(write_safetensors(words[2], lazily(follow_gradients(config, words[2]))));
  const Pipeline pipeline(config);
  if (command == "tensors") return list_tensors(pipeline);
  if (command == "single-file") return write_single_file(words[2], pipeline, at::kFloat, {});

  const Plan plan = make_plan(config, pipeline);
  if (command == "uses") return print_uses(plan);
  if (command == "decode") return print_decoding_seconds(plan);
  const ActiveKernels kernels = start_device(plan);
  const Encoded encoded(plan, pipeline);
  fill_cache(plan, pipeline, encoded, whole_demand(plan), Verify::all);
  if (command == "saved") return print_saved_bytes(plan, pipeline, encoded);
  TensorMap dump;
  add_pictures(dump, plan, pipeline.model(), encoded);
  for (int64_t step = 1; step <= plan.updates; ++step) {
    const std::vector<Batch> batches = add_update(dump, plan, pipeline.model(), encoded, step);
    if (step == 1 && command == "gradients") add_gradients(dump, plan, pipeline, batches);
  }
  write_safetensors(words[2], lazily(dump));
}

}  // namespace

int main(int count, char** words) {
  try {
    run(count, words);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << message_of(error) << '\n';
    return 1;
  }
}
