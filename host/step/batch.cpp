#include "step/batch.h"

#include <ATen/CPUGeneratorImpl.h>
#include <gesso/objective.h>

#include "memory/transfer.h"
#include "util/random.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr std::string_view own_prefix = "batch.";
constexpr std::string_view prompt_prefix = "prompt.";

Tensor row(at::ArrayRef<double> values) { return at::tensor(values, at::kDouble).to(at::kFloat).unsqueeze(0); }

/// The logarithm runs from 0.5 at 256x256 to 1.15 at 1024x1024, in a line through the area, as in other trainers.
double shift_for_area(Size size) {
  return std::exp(std::lerp(0.5, 1.15, static_cast<double>(size.area() - (1 << 16)) / ((1 << 20) - (1 << 16))));
}

double draw_quantile(const ObjectiveSettings& objective, const ModelInfo& info, Random& random) {
  const std::string way = timesteps_for(objective, info);
  if (way == "logit_normal") return 1 / (1 + std::exp(-objective.logit_mean - objective.logit_std * random.normal()));
  return way == "cubic" ? 1 - std::pow(random.uniform(), 3) : random.uniform();
}

/// From 0 (clean) to 1 (all noise).
double draw_position(const ObjectiveSettings& objective, const OpenedModel& opened, const Draw& draw, Size bucket,
                     Random random) {
  const double drawn = draw.quantile.value_or(draw_quantile(objective, opened.info(), random));
  const double shift = objective.shift_by_resolution
                           ? shift_for_area(bucket)
                           : objective.shift.value_or(opened.model().shift(bucket.width, bucket.height));
  return std::lerp(objective.timestep_range[0], objective.timestep_range[1], shift * drawn / (1 + (shift - 1) * drawn));
}

Tensor normal(at::IntArrayRef shape, Random& random) {
  return at::randn(shape, at::detail::createCPUGenerator(random.next()));
}

/// The pyramid is Jonathan Whitaker's, as sd-scripts has it: each layer is 2 to 4 times as coarse, to the power of its
/// level, and the sum is brought back to unit variance.
Tensor draw_noise(const ObjectiveSettings& objective, const Tensor& latents, Random random) {
  if (latents.is_meta()) return at::empty_like(latents);
  const at::IntArrayRef shape = latents.sizes();
  Tensor noise = normal(shape, random);
  if (objective.adaptive_noise_scale != 0) {
    const Tensor means = latents.mean({2, 3}, /*keepdim=*/true).abs();
    noise +=
        (objective.noise_offset + objective.adaptive_noise_scale * means).clamp_min(0) * normal(means.sizes(), random);
  } else if (objective.noise_offset > 0) {
    noise += objective.noise_offset * normal({1, shape[1], 1, 1}, random);
  }
  for (int level = 0; level < objective.pyramid_levels; ++level) {
    const double coarseness = std::pow(2 + 2 * random.uniform(), level);
    const auto side = [&](int axis) {
      return std::max<int64_t>(1, static_cast<int64_t>(static_cast<double>(shape[axis]) / coarseness));
    };
    noise += std::pow(objective.pyramid_discount, level) *
             at::upsample_bilinear2d(normal({1, shape[1], side(2), side(3)}, random), shape.slice(2), false);
    if (side(2) == 1 || side(3) == 1) break;
  }
  return objective.pyramid_levels > 0 ? noise / noise.std() : noise;
}

Tensor draw_latents(const TensorMap& posterior, Random& random) {
  const Tensor& mean = posterior.at("mean");
  return mean.is_meta() ? mean : mean + posterior.at("deviation") * normal(mean.sizes(), random);
}

}  // namespace

Batch Batch::to(at::Device device) const {
  Batch moved = *this;
  for (auto& [name, tensor] : moved.tensors) tensor = to_device(tensor, device);
  return moved;
}

Conditioning Batch::conditioning() const {
  Conditioning all = tensors;
  std::erase_if(all, [](const auto& entry) {
    return entry.first.starts_with(own_prefix) || entry.first.starts_with(prompt_prefix);
  });
  return all;
}

Conditioning Batch::conditioning_with(const std::string& prompt) const {
  const std::string start = concat(prompt_prefix, prompt, "/");
  Conditioning all = conditioning();
  std::erase_if(all, [](const auto& entry) { return is_of_text(entry.first); });
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(start)) all[name.substr(start.size())] = tensor;
  }
  return all;
}

TensorMap Batch::fields() const {
  TensorMap all;
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(own_prefix)) all[name.substr(own_prefix.size())] = tensor;
  }
  const Tensors columns = all.extract("numbers").mapped().view({-1, std::ssize(numbers), 1, 1, 1}).unbind(1);
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (!all.emplace(numbers[i], columns[i]).second)
      fail("The objective draws a number called ", numbers[i], ", a name that is the host's. Tell its author.");
  }
  return all;
}

BatchBuilder::BatchBuilder(const ObjectiveSettings& settings, const DataPlan& data, const OpenedModel& opened,
                           const BatchSource& source)
    : training_(settings),
      validation_{.kind = settings.kind, .guidance = settings.guidance, .unmasked_weight = settings.unmasked_weight},
      data_(data),
      opened_(opened),
      source_(source) {
  validation_.kind.options = settings.kind.component->for_validation(settings.kind.options);
}

Batch BatchBuilder::one_image(const Draw& draw, const Use& use) const {
  const bool validates = draw.quantile.has_value();
  const ObjectiveSettings& objective = validates ? validation_ : training_;
  const auto random = [&](Purpose purpose) { return Random(validates ? 0 : data_.seed, purpose, draw.position); };
  const Image& image = data_.image(draw);
  Batch batch{.tensors = conditioning_for(source_.text(data_.text(use.caption, use.inputs)),
                                          guidance_for(objective, opened_.info()), image.original, use.framing)};

  const TensorMap cached = source_.latents(image, use.framing);
  Random of_latents = random(Purpose::latent);
  const Tensor latents = batch.tensors["batch.latents"] = draw_latents(cached, of_latents);
  batch.tensors["batch.seeds"] = at::tensor(Shape{static_cast<int64_t>(of_latents.next() >> 33)});
  batch.tensors["batch.noise"] = draw_noise(objective, latents, random(Purpose::noise));
  const double floor = objective.unmasked_weight;
  batch.tensors["batch.mask"] = cached.contains("mask") ? floor + (1 - floor) * cached.at("mask")
                                                        : at::ones({1, 1, latents.size(2), latents.size(3)});

  Random of_partners = random(Purpose::partner_latent);
  batch.tensors.merge(image_entries(use.inputs, source_));
  if (const auto deviation = batch.tensors.extract(image_deviation); deviation && use.inputs[0].is_masked()) {
    Tensor& masked = batch.tensors.at(image_name(0));
    masked = draw_latents({{"mean", masked}, {"deviation", deviation.mapped()}}, of_partners);
  }
  if (use.without_source) batch.tensors[image_name(0)] = at::zeros_like(batch.tensors.at(image_name(0)));
  if (use.rejected) batch.tensors["batch.rejected"] = draw_latents(source_.input(*use.rejected), of_partners);

  const double position = draw_position(objective, opened_, draw, image.bucket, random(Purpose::timestep));
  const Dataset& dataset = *image.dataset;
  std::vector<double> values{validates ? 1 : dataset.weight * (dataset.regularize ? objective.prior_weight : 1)};
  batch.numbers = {"weight"};
  for (const auto& [name, value] : objective.kind.component->draw(
           opened_.model(), position, random(Purpose::objective).next(), objective.kind.options)) {
    batch.numbers.push_back(name);
    values.push_back(value);
  }
  batch.tensors["batch.numbers"] = row(values);
  return batch;
}

TensorMap BatchBuilder::stacked(std::map<std::string, Tensors> parts) const {
  for (const TextEncoder* encoder : opened_.model().text_encoders()) pad_to_longest(*encoder, parts);
  TensorMap all;
  for (const auto& [name, tensors] : parts) all[name] = at::cat(tensors);
  return all;
}

// They are padded together, so that an objective can join them in one forward.
TensorMap BatchBuilder::encoded_prompts(const std::vector<Use>& uses) const {
  const auto& prompts = data_.objective_prompts;
  const bool any_is_zeros = std::ranges::any_of(prompts, [](const auto& entry) { return !entry.second; });
  std::map<std::string, Tensors> parts;
  std::map<Text, TensorMap> read;  // the images share a prompt's, unless the encoder sees their inputs
  for (const auto& [prompt, words] : prompts) {
    for (const Use& use : uses) {
      const auto [entry, is_new] = read.try_emplace(data_.text(words.value_or(""), use.inputs));
      if (is_new) entry->second = source_.text(entry->first);
      for (const auto& [name, tensor] : entry->second) parts[name].push_back(tensor);
      if (any_is_zeros) parts[text_weight].push_back(at::full({1}, words ? 1.0 : 0.0));
    }
  }
  TensorMap all;
  for (const auto& [name, tensor] : stacked(std::move(parts))) {
    const Tensors each = tensor.split(std::ssize(uses));
    for (size_t i = 0; const auto& [prompt, words] : prompts) all[concat(prompt_prefix, prompt, "/", name)] = each[i++];
  }
  return all;
}

Batch BatchBuilder::build(const Draws& draws) const {
  const OnHost host;
  Batch joined;
  std::map<std::string, Tensors> parts;
  std::vector<Use> uses;
  for (const Draw& draw : draws) {
    const Batch one = one_image(draw, uses.emplace_back(use_of(data_, draw)));
    if (!parts.empty() && one.numbers != joined.numbers) {
      fail("The objective ", training_.kind.name, " draws ", join(one.numbers), " for one image and ",
           join(joined.numbers), " for another. Tell its author.");
    }
    joined.numbers = one.numbers;
    for (const auto& [name, tensor] : one.tensors) parts[name].push_back(tensor);
  }
  joined.tensors = stacked(std::move(parts));
  joined.tensors.merge(encoded_prompts(uses));
  return joined;
}

}  // namespace gesso
