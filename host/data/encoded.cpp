#include "data/encoded.h"

#include <gesso/log.h>

#include <set>

#include "data/captions.h"
#include "data/pixels.h"
#include "files/digest.h"
#include "memory/tiles.h"
#include "memory/transfer.h"
#include "report/progress.h"
#include "report/watchdog.h"
#include "train/batch.h"
#include "util/signals.h"
#include "util/text.h"

namespace gesso {
namespace {

/// Every text of the run, with where it first occurs.
std::map<std::string, std::string> texts_of(const Plan& plan) {
  std::map<std::string, std::string> sources;
  for (const Picture& picture : plan.manifest.pictures) {
    for (int64_t variant = 0; variant < (picture.captions.shuffle ? plan.config.cache_variants : 1); ++variant) {
      sources.emplace(caption_variant(picture.caption, picture.captions, variant), picture.path);
    }
  }
  for (const SampleJob& prompt : plan.samples) {
    sources.emplace(prompt.text, "a sample prompt");
    if (prompt.negative) sources.emplace(*prompt.negative, "a negative prompt");
  }
  return sources;
}

/// Has `make` fill the cache with the entries that are needed. All ranks share them; then, since the cache may be a
/// machine's own, the ranks of each machine share those that it still lacks.
template <class Entry>
void share_out(World& world, const Cache& cache, std::map<std::string, Entry> needed, const auto& make) {
  const Place& place = world.place();
  const auto make_share = [&](int64_t rank, int64_t ranks) {
    std::map<std::string, Entry> own = needed;
    std::erase_if(own,
                  [&](const auto& entry) { return std::stoll(entry.first.substr(0, 8), nullptr, 16) % ranks != rank; });
    if (!own.empty()) make(own);
  };
  world.together([&] { make_share(place.rank, place.ranks); });
  if (place.local_ranks == place.ranks) return;
  world.together([&] {
    std::erase_if(needed, [&](const auto& entry) { return cache.has(entry.first); });
    make_share(place.local_rank, place.local_ranks);
  });
}

}  // namespace

Encoded::Encoded(const Plan& plan, const Pipeline& pipeline)
    : cache_(plan.config.cache_dir), variants_(plan.config.cache_variants) {
  const at::NoGradGuard no_grad;
  note_activity("encoding pictures and captions");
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
  const std::string encoder = concat(identity(plan, pipeline, network), ' ', plan.encode_tile);
  NeededPictures needed;
  for (const Picture& picture : plan.manifest.pictures) {
    stop_if_requested();
    picture_keys_.push_back(digest(concat(encoder, ' ', digest_file(picture.path), ' ', picture.bucket,
                                          picture.mask.empty() ? "" : digest_file(picture.mask))));
    if (!cache_.has(picture_keys_.back())) needed.emplace(picture_keys_.back(), &picture);
    note_progress();
  }
  share_out(*plan.world, cache_, std::move(needed),
            [&](const NeededPictures& own) { make_latents(plan, pipeline, own); });
}

void Encoded::make_latents(const Plan& plan, const Pipeline& pipeline, const NeededPictures& needed) {
  Network& network = pipeline.network(Role::picture_encoder);
  const Loaded loaded(pipeline, network, encoder_placement(plan, network.spec.role, plan.device.get()));
  Progress progress("Encoding pictures", 0, std::ssize(needed));
  std::vector<std::string> problems;
  for (const auto& [key, picture] : needed) {
    stop_if_requested();
    Tensor pixels;
    Tensor mask;
    try {
      const OnHost host;
      const bool own_mask = picture->mask == picture->path;
      if (!picture->mask.empty())
        mask = read_pixels(picture->mask, picture->bucket, own_mask ? Layer::alpha : Layer::on_white);
      pixels = read_pixels(picture->path, picture->bucket, own_mask ? Layer::colour : Layer::on_white);
    } catch (const Error& error) {
      problems.emplace_back(error.what());
    }
    if (pixels.defined()) {
      const Posterior posterior =
          encode_in_tiles(pipeline.model(), to_device(pixels, plan.device.get()), plan.encode_tile);
      TensorMap entry{{"mean", posterior.mean}, {"deviation", posterior.deviation}};
      if (mask.defined())
        entry["mask"] = at::adaptive_avg_pool2d(to_device(mask, plan.device.get()).mean(1, true) / 2 + 0.5,
                                                posterior.mean.sizes().slice(2));
      store(key, entry, picture->path);
    }
    progress.advance();
  }
  report_data_problems(problems);
}

void Encoded::encode_texts(const Plan& plan, const Pipeline& pipeline, const TextEncoder& encoder) {
  Network& network = pipeline.network(encoder);
  const std::string prefix = identity(plan, pipeline, network);
  NeededTexts needed;
  std::set<std::string> cut;
  if (is_trained(encoder, plan.config)) trained_.push_back(&encoder);
  for (const auto& [text, source] : texts_of(plan)) {
    stop_if_requested();
    Tokens tokens = encoder.tokenize(text);
    note_progress();
    if (tokens.cut) cut.insert(source);
    if (is_trained(encoder, plan.config)) continue;
    const std::string& key = text_keys_[text].emplace_back(digest(concat(prefix, at::IntArrayRef(tokens.ids))));
    if (!cache_.has(key)) needed.emplace(key, std::pair(std::move(tokens), source));
  }
  if (!cut.empty()) {
    log::warn(concat(encoder.folder(), " reads ", encoder.length(), " tokens, which cuts ",
                     counted(std::ssize(cut), "caption"), ": ", join_some({cut.begin(), cut.end()}, 3), "."));
  }
  share_out(*plan.world, cache_, std::move(needed),
            [&](const NeededTexts& own) { make_texts(plan, pipeline, encoder, own); });
}

void Encoded::make_texts(const Plan& plan, const Pipeline& pipeline, const TextEncoder& encoder,
                         const NeededTexts& needed) {
  Network& network = pipeline.network(encoder);
  const Loaded loaded(pipeline, network, encoder_placement(plan, network.spec.role, plan.device.get()));
  Progress progress("Encoding text with " + encoder.folder(), 0, std::ssize(needed));
  for (auto next = needed.begin(); next != needed.end();) {
    stop_if_requested();
    auto entry = next;
    Tensors ids;
    for (; next != needed.end() && std::ssize(ids) < plan.captions_at_a_time(); ++next)
      ids.push_back(at::tensor(next->second.first.ids));
    const TensorMap outputs = encoder.encode(at::stack(ids).to(plan.device.get()));
    for (int64_t row = 0; entry != next; ++entry, ++row) {
      TensorMap own;
      for (const auto& [name, tensor] : outputs) own[name] = tensor.narrow(0, row, 1);
      store(entry->first, own, "the caption of " + entry->second.second);
      progress.advance();
    }
  }
}

void Encoded::store(const std::string& key, const TensorMap& tensors, const std::string& source) {
  for (const auto& [name, tensor] : tensors) {
    if (!std::isfinite(tensor.sum(at::kFloat).item<double>())) {
      fail("The model's encoder gave values that are not finite for ", source,
           ". The fault is in its weights, not in that file. ",
           "Download the model again, or set train.precision = \"fp32\".");
    }
  }
  cache_.write(key, tensors);
  ++made_;
}

TensorMap Encoded::text(const std::string& caption) const {
  TensorMap tensors;
  for (const TextEncoder* encoder : trained_) {
    const std::scoped_lock lock(tokenizing_);
    tensors[ids_name(*encoder)] = at::tensor(encoder->tokenize(caption).ids).unsqueeze(0);
  }
  if (text_keys_.empty()) return tensors;
  for (const std::string& key : text_keys_.at(caption)) tensors.merge(cache_.read(key));
  return tensors;
}

std::string Encoded::caption(const Picture& picture, uint64_t draw) const {
  return caption_variant(picture.caption, picture.captions,
                         static_cast<int64_t>(text_keys_.empty() ? draw >> 1 : draw % variants_));
}

Placement encoder_placement(const Plan& plan, Role role, at::Device device) {
  return {.compute = at::device(device).dtype(plan.encoder_type()),
          .streamed = role == Role::text_encoder && plan.stream_encoders ? all_blocks : 0,
          .channels_last = plan.traits.channels_last};
}

}  // namespace gesso
