#include "data/encoded.h"

#include <gesso/log.h>

#include "data/pixels.h"
#include "files/digest.h"
#include "report/progress.h"
#include "train/batch.h"
#include "util/signals.h"
#include "util/text.h"

namespace gesso {
namespace {

/// Every text of the run, with where it first occurs.
std::map<std::string, std::string> texts_of(const Plan& plan) {
  std::map<std::string, std::string> sources;
  for (const Picture& picture : plan.manifest.pictures) sources.emplace(picture.caption, picture.path);
  for (const SampleJob& prompt : plan.samples) {
    sources.emplace(prompt.text, "a sample prompt");
    if (prompt.negative) sources.emplace(*prompt.negative, "a negative prompt");
  }
  return sources;
}

}  // namespace

Encoded::Encoded(const Plan& plan, const Pipeline& pipeline) : cache_(plan.config.cache_dir) {
  const at::NoGradGuard no_grad;
  encode_pictures(plan, pipeline);
  for (const TextEncoder* encoder : pipeline.model().text_encoders()) {
    plan.device.release_unused();
    encode_texts(plan, pipeline, *encoder);
  }
  plan.device.release_unused();
}

std::string Encoded::identity(const Plan& plan, const Pipeline& pipeline, const Network& network) const {
  return concat(plan.config.family.name, ' ', network.spec.folder, ' ',
                cache_.identity(pipeline.source().configs()[network.spec.folder + "/config.json"],
                                pipeline.source().weights(network.spec)),
                ' ', plan.device.get().type(), ' ', plan.encoder_type());
}

void Encoded::encode_pictures(const Plan& plan, const Pipeline& pipeline) {
  Network& network = pipeline.network(Role::picture_encoder);
  const std::string encoder = identity(plan, pipeline, network);
  std::map<std::string, const Picture*> needed;
  for (const Picture& picture : plan.manifest.pictures) {
    stop_if_requested();
    picture_keys_.push_back(digest(concat(encoder, ' ', digest_file(picture.path), ' ', picture.bucket, picture.mask.empty() ? "" : digest_file(picture.mask))));
    if (!cache_.has(picture_keys_.back())) needed.emplace(picture_keys_.back(), &picture);
  }
  if (needed.empty()) return;

  const Loaded loaded = pipeline.load(network, plan.encoder_compute());
  Progress progress("Encoding pictures", 0, std::ssize(needed));
  std::vector<std::string> problems;
  for (const auto& [key, picture] : needed) {
    stop_if_requested();
    Tensor pixels;
    Tensor mask;
    try {
      const bool own_mask = picture->mask == picture->path;
      if (!picture->mask.empty()) mask = read_pixels(picture->mask, picture->bucket, own_mask ? Layer::alpha : Layer::on_white);
      pixels = read_pixels(picture->path, picture->bucket, own_mask ? Layer::colour : Layer::on_white);
    } catch (const Error& error) {
      problems.emplace_back(error.what());
    }
    if (pixels.defined()) {
      const Posterior posterior = pipeline.model().encode(pixels.to(plan.device.get()));
      TensorMap entry{{"mean", posterior.mean}, {"deviation", posterior.deviation}};
      if (mask.defined()) entry["mask"] = at::adaptive_avg_pool2d(mask.mean(1, true) / 2 + 0.5, posterior.mean.sizes().slice(2));
      store(key, entry, picture->path);
    }
    progress.advance();
  }
  report_data_problems(problems);
}

void Encoded::encode_texts(const Plan& plan, const Pipeline& pipeline, const TextEncoder& encoder) {
  Network& network = pipeline.network(encoder);
  const std::string prefix = identity(plan, pipeline, network);
  std::map<std::string, std::pair<Tokens, std::string>> needed;
  std::vector<std::string> cut;
  for (const auto& [text, source] : texts_of(plan)) {
    stop_if_requested();
    Tokens tokens = encoder.tokenize(text);
    if (tokens.cut) cut.push_back(source);
    if (is_trained(encoder, plan.config)) {
      ids_[text][ids_name(encoder)] = at::tensor(tokens.ids).unsqueeze(0);
      continue;
    }
    const std::string& key = text_keys_[text].emplace_back(digest(concat(prefix, at::IntArrayRef(tokens.ids))));
    if (!cache_.has(key)) needed.emplace(key, std::pair(std::move(tokens), source));
  }
  if (!cut.empty()) {
    log::warn(concat(encoder.folder(), " reads ", encoder.length(), " tokens, which cuts ",
                     counted(std::ssize(cut), "caption"), ": ", join_some(cut, 3), "."));
  }
  if (needed.empty()) return;

  const Loaded loaded = pipeline.load(network, plan.encoder_compute());
  Progress progress("Encoding text with " + encoder.folder(), 0, std::ssize(needed));
  for (const auto& [key, item] : needed) {
    stop_if_requested();
    store(key, encode_tokens(encoder, item.first, plan.device.get()), "the caption of " + item.second);
    progress.advance();
  }
}

void Encoded::store(const std::string& key, const TensorMap& tensors, const std::string& source) {
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.isfinite().all().item<bool>()) {
      fail("The model's encoder gave values that are not finite for ", source,
           ". The fault is in its weights, not in that file. ",
           "Download the model again, or set train.precision = \"fp32\".");
    }
  }
  cache_.write(key, tensors);
  ++made_;
}

TensorMap Encoded::text(const std::string& caption) const {
  TensorMap tensors = ids_.contains(caption) ? ids_.at(caption) : TensorMap();
  if (!text_keys_.contains(caption)) return tensors;
  for (const std::string& key : text_keys_.at(caption)) tensors.merge(cache_.read(key));
  return tensors;
}

TensorMap encode_tokens(const TextEncoder& encoder, const Tokens& tokens, at::Device device) {
  return encoder.encode(at::tensor(tokens.ids).unsqueeze(0).to(device));
}

}  // namespace gesso
