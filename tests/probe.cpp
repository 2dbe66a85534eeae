// Shows the tests what the host computes on the way, by calling the same code as `gesso train`.
//
//   tokenize clip|t5|bytes FOLDER LENGTH   from a JSON list of texts on standard input to their ids
//   tensors plan CONFIG ...                the tensors that the model asks for: folder, name and shape
//   saved plan CONFIG ...                  the bytes that a forward pass keeps for backward
//   uses plan CONFIG ...                   a JSON line for each use of an image: its caption, crop and flip
//   decode plan CONFIG ...                 the seconds that it takes to turn all images into tensors
//   single-file FILE plan CONFIG ...       the model in its original layout
//   steps FILE plan CONFIG ...             replaces the values and gradients in FILE by the optimizer's results
//   batches FILE plan CONFIG ...           each image's encoding, and every pass of the run with its input images
//   gradients FILE plan CONFIG ...         the same, and the first update's predictions, loss and gradients

#include <gesso/tokenizer.h>

#include <iostream>

#include "cache/encoding.h"
#include "cli/commands.h"
#include "config/schema.h"
#include "data/pixels.h"
#include "files/safetensors.h"
#include "memory/transfer.h"
#include "model/layouts.h"
#include "plan/plan.h"
#include "step/kernels.h"
#include "step/training_model.h"
#include "trainables/model_export.h"
#include "util/errors.h"
#include "util/progress.h"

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

void list_tensors(const OpenedModel& opened) {
  for (const auto& network : opened.networks()) {
    for (const auto& weight : network->weights) {
      for (const WeightState::InFiles& part : weight->stored)
        std::cout << network->spec.folder << '\t' << part.name << '\t' << Json(part.shape_in_files()) << '\n';
    }
  }
}

void add_all(TensorMap& dump, const std::string& prefix, const TensorMap& tensors) {
  for (const auto& [name, tensor] : tensors) dump[concat(prefix, "/", name)] = moved_to_host(tensor.detach());
}

void add_images(TensorMap& dump, const Plan& plan, const Model& model, const EncoderCache& encoded) {
  for (size_t i = 0; i < plan.data.manifest.images.size(); ++i) {
    const Image& image = plan.data.manifest.images[i];
    const Use use = use_of(plan.data, {.image = i});
    TensorMap tensors = encoded.text({use.caption, use.inputs});
    tensors.merge(encoded.latents(image, use.framing));
    tensors["pixels"] = read_pixels(image, use.framing).colours;
    for (const TextEncoder* encoder : model.text_encoders())
      tensors[encoder->folder()] = at::tensor(encoder->tokenize(use.caption).ids);
    add_all(dump, "pictures/" + image.path.filename().string(), tensors);
  }
}

std::vector<Batch> add_update(TensorMap& dump, const Plan& plan, const BatchBuilder& builder, int64_t step) {
  std::vector<Batch> batches;
  for (const Draws& pass :
       plan.data.order.micro_batches(plan.data.order.draws_of(step), plan.execution.memory.micro_batch)) {
    const Batch batch = builder.build(pass);
    TensorMap tensors = batch.conditioning();
    const TensorMap own = batch.fields();
    tensors.insert({{"latents", own.at("latents")}, {"noise", own.at("noise")}, {"time", own.at("time").flatten()}});
    for (const auto& [name, tensor] : own) tensors["batch." + name] = tensor;
    Shape images;
    std::map<std::string, Tensors> pixels;
    for (const Draw& draw : pass) {
      images.push_back(static_cast<int64_t>(draw.image));
      for (size_t i = 0; const InputImage& input : use_of(plan.data, draw).inputs)
        pixels[concat("pixels.", i++)].push_back(read_pixels(input).colours);
    }
    for (const auto& [name, each] : pixels) tensors[name] = at::cat(each);
    tensors["pictures"] = at::tensor(images);
    add_all(dump, concat("updates/", step, "/", batches.size()), tensors);
    batches.push_back(batch.to(plan.execution.device.get()));
  }
  return batches;
}

void add_gradients(TensorMap& dump, const Plan& plan, const OpenedModel& opened, const std::vector<Batch>& batches) {
  World alone{Place()};
  TrainingModel training(plan.config, plan.execution, opened, alone, plan.execution.device.get());
  const TensorMap trained = training.optimizer().values();
  add_all(dump, "initial", trained);
  for (const auto& weight : opened.network(Role::denoiser).weights) {
    if (weight->format != Format::plain) add_all(dump, "widened", parts_of(*weight, Weight(weight).get()));
  }
  // A fresh adapter changes nothing, and half of its gradients are zero.
  at::manual_seed(0);
  for (const auto& [name, tensor] : plan.config.is_frozen(Role::denoiser) ? trained : TensorMap()) {
    tensor.add_(0.1 * at::randn(tensor.sizes()).to(tensor.device()));
  }
  add_all(dump, "weights", trained);

  const double share = 1 / static_cast<double>(plan.data.order.draws_of(1).size());
  Tensors losses;
  for (const Batch& batch : batches) {
    dump[concat("updates/1/", losses.size(), "/prediction")] =
        training.forward(batch, plan.config.objective.kind.options).prediction.detach();
    losses.push_back(training.forward_backward(batch, share, {}));
  }
  dump["loss"] = at::stack(losses).sum() * share;
  add_all(dump, "gradients", training.optimizer().gradients());
}

/// Each of the file's "values/NAME" has a stack of "gradients/NAME". Names that start with "text" get that group's
/// rate, and those that end with "outer" are in no block.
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
                       .trainable = name.starts_with("text") ? 1U : 0U,
                       .place = {name.starts_with("text") ? "text" : "denoiser", !name.ends_with("outer")}});
  }
  OptimizerState optimizer(config, trained, {.device = device.get()});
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
    optimizer.step(1, {share * config.rates.peak, share * config.trainables.back().rate}, counters);
    device.synchronize();
    seconds.push_back(at::scalar_tensor(watch.seconds()));
  }
  TensorMap dump{{"seconds", at::stack(seconds)}};
  add_all(dump, "values", optimizer.values());
  optimizer.with_weights(Weights::plain, [&] { add_all(dump, "used", optimizer.values()); });
  if (config.train.ema_decay > 0)
    optimizer.with_weights(Weights::ema, [&] { add_all(dump, "ema", optimizer.values()); });
  return dump;
}

void print_saved_bytes(const Plan& plan, const OpenedModel& opened, const BatchBuilder& builder) {
  World alone{Place()};
  TrainingModel training(plan.config, plan.execution, opened, alone, plan.execution.device.get());
  const auto live_bytes = [&] {
    plan.execution.device.restart_peak();
    return plan.execution.device.peak_bytes();
  };
  const int64_t before = live_bytes();
  const Loss kept = training.forward(builder.build(plan.data.order.draws_of(1)).to(plan.execution.device.get()),
                                     plan.config.objective.kind.options);
  std::cout << live_bytes() - before << '\n';
}

void print_uses(const Plan& plan) {
  for (int64_t step = 1; step <= plan.schedule.steps; ++step) {
    for (const Draw& draw : plan.data.order.draws_of(step)) {
      const Use use = use_of(plan.data, draw);
      const fs::path& path = plan.data.image(draw).path;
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
  for (const Image& image : plan.data.manifest.images) read_pixels(image, frame(image.original, image.bucket));
  std::cout << watch.seconds() << '\n';
}

void run(int count, char** words) {
  const std::string command = count > 3 ? words[1] : "";
  if (command == "tokenize" && count == 5) return tokenize(words[2], words[3], std::stoll(words[4]));

  const int skipped = std::set<std::string>{"tensors", "saved", "uses", "decode"}.contains(command) ? 1 : 2;
  const Arguments arguments = parse_arguments(count - skipped, words + skipped).value();
  Catalog catalog(arguments.plugins, arguments.plugin_folders, host_options);
  const Config config = config_from(arguments, catalog, Need::training);
  if (command == "steps") return void(write_safetensors(words[2], lazily(follow_gradients(config, words[2]))));
  const OpenedModel opened = open_model(config);
  if (command == "tensors") return list_tensors(opened);
  if (command == "single-file") return write_single_file(words[2], opened, at::kFloat, {});

  const Plan plan = make_plan(config, opened);
  if (command == "uses") return print_uses(plan);
  if (command == "decode") return print_decoding_seconds(plan);
  const ActiveKernels kernels = start_device(plan.execution);
  const EncoderCache encoded(plan.config, plan.execution, opened, plan.forecast.work.shapes);
  const BatchBuilder builder(plan.config.objective, plan.data, opened, encoded);
  World alone{Place()};
  fill_cache(plan.execution, alone, opened, encoded, whole_demand(plan.data), Verify::all);
  if (command == "saved") return print_saved_bytes(plan, opened, builder);
  TensorMap dump;
  add_images(dump, plan, opened.model(), encoded);
  for (int64_t step = 1; step <= plan.schedule.steps; ++step) {
    const std::vector<Batch> batches = add_update(dump, plan, builder, step);
    if (step == 1 && command == "gradients") add_gradients(dump, plan, opened, batches);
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
