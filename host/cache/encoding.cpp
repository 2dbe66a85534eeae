#include "cache/encoding.h"

#include <gesso/runtime/log_sinks.h>

#include <future>

#include "cache/encode_one.h"
#include "files/disk_space.h"
#include "util/progress.h"
#include "util/signals.h"
#include "util/text.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

struct NeededImage {
  const fs::path* path = nullptr;
  std::pair<const Image*, Framing> target;  ///< unless it is an input
  const InputImage* input = nullptr;

  Pixels read() const { return input != nullptr ? read_pixels(*input) : read_pixels(*target.first, target.second); }
};

/// By their keys; a text with where it comes from.
using NeededImages = std::map<std::string, NeededImage>;
using NeededTexts = std::map<std::string, const std::pair<const Text, std::string>*>;

void require_space(const fs::path& folder, int64_t bytes) {
  if (const auto free = free_bytes(folder); free && *free < bytes) {
    fail("The cache needs ", format_bytes(bytes), " more in ", folder.string(), ", and its disk has ",
         format_bytes(*free),
         " free. Free some space, run `gesso cache --prune`, lower cache.variants, or choose another cache.dir.");
  }
}

class Filler {
 public:
  Filler(const Execution& execution, World& world, const OpenedModel& opened, const EncoderCache& encoded,
         Verify verify)
      : execution_(execution),
        world_(world),
        opened_(opened),
        encoded_(encoded),
        bytes_to_verify_(verify == Verify::all ? std::numeric_limits<int64_t>::max() : int64_t{1} << 30) {}

  int64_t fill(const Demand& demand) {
    NeededImages images;
    std::map<const TextEncoder*, NeededTexts> texts;
    world_.together([&] {
      int64_t bytes = 0;
      for (const auto& framed : demand.images) {
        const std::string key = encoded_.key(*framed.first, framed.second);
        if (lacks(key) && images.emplace(key, NeededImage{&framed.first->path, framed}).second)
          bytes += encoded_.shapes().latent_bytes(framed.second.bucket);
      }
      for (const InputImage& input : demand.inputs) {
        const std::string key = encoded_.key(input);
        if (lacks(key) && images.emplace(key, NeededImage{.path = &input.path, .input = &input}).second)
          bytes += encoded_.shapes().input_bytes(input);
      }
      for (const auto& text : demand.texts) bytes += add_text(texts, text);
      require_space(execution_.cache_folder, bytes);
    });

    share_out(std::move(images), [&](const NeededImages& own) { make_latents(own); });
    for (const TextEncoder* encoder : opened_.model().text_encoders())
      share_out(std::move(texts[encoder]), [&](const NeededTexts& own) { make_texts(*encoder, own); });
    return made_;
  }

 private:
  bool lacks(const std::string& key) {
    stop_if_requested();
    note_progress();
    const DiskCache& cache = encoded_.cache();
    if (!looked_at_.insert(key).second) return false;
    if (bytes_to_verify_ <= 0) return !cache.has(key);
    if (!cache.has_whole(key)) return true;
    std::error_code gone;
    bytes_to_verify_ -= static_cast<int64_t>(fs::file_size(cache.file(key), gone));
    return false;
  }

  /// Returns the bytes that it will add to the cache.
  int64_t add_text(std::map<const TextEncoder*, NeededTexts>& needed, const std::pair<const Text, std::string>& text) {
    bool added = false;
    std::map<std::string, double> rows;
    for (const TextEncoder* encoder : opened_.model().text_encoders()) {
      if (!encoded_.is_cached(*encoder)) continue;
      const Tokens tokens = encoded_.tokenize(*encoder, text.first);
      const std::string key = encoded_.key(*encoder, text.first, tokens);
      if (lacks(key)) added |= needed[encoder].emplace(key, &text).second;
      if (const Unpadded* unpadded = as_unpadded(*encoder))
        rows[encoder->folder()] = static_cast<double>(unpadded->rows(tokens));
    }
    return added ? encoded_.shapes().text_bytes(rows) : 0;
  }

  /// All ranks share the entries. Then, since the cache may be a machine's own, the ranks of each machine share those
  /// that it still lacks.
  template <class Entry>
  void share_out(std::map<std::string, Entry> needed, const auto& make) const {
    const Place& place = world_.place();
    const auto make_share = [&](int64_t rank, int64_t ranks) {
      std::map<std::string, Entry> own = needed;
      std::erase_if(
          own, [&](const auto& entry) { return std::stoll(entry.first.substr(0, 8), nullptr, 16) % ranks != rank; });
      if (!own.empty()) make(own);
      execution_.device.release_unused();
    };
    world_.together([&] { make_share(place.rank, place.ranks); });
    if (world_.least(place.local_ranks) == place.ranks) return;
    world_.together([&] {
      std::erase_if(needed, [&](const auto& entry) { return encoded_.cache().has_whole(entry.first); });
      make_share(place.local_rank, place.local_ranks);
    });
  }

  void make_latents(const NeededImages& needed) {
    const at::Device device = execution_.device.get();
    const Loaded loaded(opened_, opened_.network(Role::picture_encoder),
                        encoder_placement(execution_, Role::picture_encoder, device));
    Progress progress("Encoding images", 0, std::ssize(needed));
    // The next image is decoded while the device encodes this one.
    const auto decode = [&](NeededImages::const_iterator entry) {
      if (entry == needed.end()) return std::future<Pixels>();
      return std::async(std::launch::async, [entry] { return entry->second.read(); });
    };
    std::future<Pixels> ahead = decode(needed.begin());
    for (auto entry = needed.begin(); entry != needed.end(); ++entry, progress.advance()) {
      stop_if_requested();
      const Pixels pixels = ahead.get();
      ahead = decode(std::next(entry));
      const NeededImage& image = entry->second;
      const int64_t tile = execution_.encode_tile;
      store(entry->first,
            image.input != nullptr ? encode_input(opened_.model(), *image.input, pixels, device, tile)
                                   : encode_target(opened_.model(), pixels, device, tile),
            *image.path);
    }
  }

  void make_texts(const TextEncoder& encoder, const NeededTexts& needed) {
    const auto loaded =
        load_encoder(opened_, encoder, encoder_placement(execution_, Role::text_encoder, execution_.device.get()));
    Progress progress("Encoding text with " + encoder.folder(), 0, std::ssize(needed));
    const at::Device device = execution_.device.get();
    std::vector<NeededTexts::const_iterator> waiting;
    const auto encode_waiting = [&] {
      std::vector<Tokens> texts;
      texts.reserve(waiting.size());
      for (const auto& entry : waiting) texts.push_back(encoded_.tokenize(encoder, entry->second->first));
      for (size_t i = 0; const TensorMap& own : encode_texts(encoder, texts, device)) {
        store(waiting[i]->first, own, waiting[i]->second->second);
        progress.advance();
        ++i;
      }
      waiting.clear();
    };
    for (auto entry = needed.begin(); entry != needed.end(); ++entry) {
      stop_if_requested();
      if (const auto& [text, source] = *entry->second; is_seen(text, encoder)) {
        store(entry->first, encode_text(encoder, text, encoded_.tokenize(encoder, text), device), source);
        progress.advance();
      } else {
        waiting.push_back(entry);
        if (std::ssize(waiting) == execution_.captions_at_a_time()) encode_waiting();
      }
    }
    if (!waiting.empty()) encode_waiting();
  }

  void store(const std::string& key, const TensorMap& tensors, const std::string& source) {
    for (const auto& [name, tensor] : tensors) {
      if (!std::isfinite(tensor.sum(at::kFloat).item<double>())) {
        fail("The model's encoder gave values that are not finite for ", source,
             ". The fault is in its weights, not in that file. ",
             "Download the model again, or set train.precision = \"fp32\".");
      }
    }
    encoded_.cache().write(key, tensors);
    ++made_;
  }

  const Execution& execution_;
  World& world_;
  const OpenedModel& opened_;
  const EncoderCache& encoded_;
  int64_t bytes_to_verify_;
  std::set<std::string> looked_at_;
  int64_t made_ = 0;
};

}  // namespace

int64_t fill_cache(const Execution& execution, World& world, const OpenedModel& opened, const EncoderCache& encoded,
                   const Demand& demand, Verify verify) {
  const at::NoGradGuard no_grad;
  note_activity("encoding images and captions");
  return Filler(execution, world, opened, encoded, verify).fill(demand);
}

void report_cut_texts(const DataPlan& data, const OpenedModel& opened, const EncoderCache& encoded) {
  for (const TextEncoder* encoder : opened.model().text_encoders()) {
    const auto is_cut = [&](const std::string& words) { return encoded.tokenize(*encoder, {words}).cut; };
    std::vector<std::string> cut;
    for (const Image& image : data.manifest.images_once()) {
      if (std::ranges::any_of(whole_captions(image), is_cut)) cut.push_back(image.path);
    }
    for (size_t i = 0; i < data.prompts.size(); ++i) {
      if (is_cut(data.prompts[i].text) || is_cut(data.prompts[i].negative.value_or("")))
        cut.push_back(concat("sample.prompts.", i));
    }
    if (cut.empty()) continue;
    const std::string start = concat(encoder->folder(), " reads ", encoder->length(), " tokens, which cuts ",
                                     counted(std::ssize(cut), "caption"));
    constexpr size_t shown = 10;
    log::warn(concat(start, ": ", join_some(cut, shown), cut.size() > shown ? ". train.log lists them." : "."));
    if (cut.size() > shown) log::record(concat(start, ":\n  ", join(cut, "\n  ")));
  }
}

Placement encoder_placement(const Execution& execution, Role role, at::Device device) {
  return {.compute = at::device(device).dtype(execution.encoder_type()),
          .swapped = role == Role::text_encoder && execution.swap_encoders ? all_blocks : 0,
          .channels_last = execution.traits.channels_last};
}

}  // namespace gesso
