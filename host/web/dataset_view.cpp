#include "data/image_codec.h"
#include "data/input_rules.h"
#include "data/variants.h"
#include "files/mapped_file.h"
#include "trainables/trainables.h"
#include "util/text.h"
#include "web/form.h"

namespace gesso::web {
namespace {

Json framed(const Partner& file) {
  const auto pair = [](Size size) { return Json{size.width, size.height}; };
  return {{"path", file.path.string()},
          {"digest", file.digest.substr(0, 8)},
          {"size", pair(file.original)},
          {"bucket", pair(file.bucket)},
          {"scaled", pair(frame(file.original, file.bucket).scaled)}};
}

Json partners_of(const Image& image) {
  Json all = Json::array();
  for (const Partner& input : image.inputs) all.emplace_back(framed(input))["role"] = "input";
  if (image.inpaint_mask) all.emplace_back(framed(*image.inpaint_mask))["role"] = "mask";
  if (image.rejected) all.emplace_back(framed(*image.rejected))["role"] = "rejected";
  return all;
}

}  // namespace

// What would stop a run is shown as excluded, so that the rest can be seen.
Json Form::dataset(const Checked& checked) const {
  std::unique_lock lock(using_catalog_);
  Config config = load_config(Document(checked.folder / "gesso.toml", checked.toml), catalog_, Need::model);
  const ScanSettings settings = scan_settings(config, open_model(config));
  lock.unlock();
  for (Dataset& dataset : config.data) {
    dataset.excludes_damaged = true;
    if (dataset.caption_files.missing.empty() || dataset.caption_files.missing == "stop")
      dataset.caption_files.missing = "empty";
  }
  const Manifest manifest = scan_datasets(config.data, settings);

  Json images = Json::array();
  for (const Image& image : manifest.images) {
    Json& own = images.emplace_back(framed({image.path, image.digest, image.original, image.bucket}));
    own.update({{"caption", join(whole_captions(image), "\n")},
                {"has_caption", image.has_caption},
                {"repeats", image.repeats},
                {"moves", image.dataset->random_crop},
                {"partners", partners_of(image)}});
  }
  Json excluded = Json::array();
  for (const auto& [path, reason] : manifest.excluded)
    excluded.push_back({{"path", path.string()}, {"reason", reason}});
  return {{"pictures", images}, {"excluded", excluded}};
}

std::string thumbnail(const fs::path& file) {
  constexpr double side = 320;
  const MappedFile contents(file);
  const auto size = image_codec().measure(contents.bytes());
  if (!size || size->area() > most_pixels) fail(file.string(), " is not an image that can be shown.");
  const double scale = std::min(1.0, side / static_cast<double>(std::max(size->width, size->height)));
  const auto scaled = [&](int64_t length) {
    return std::max<int64_t>(1, std::llround(scale * static_cast<double>(length)));
  };
  const Size small{.width = scaled(size->width), .height = scaled(size->height)};
  return image_codec().encode_png(
      image_codec().decode(contents.bytes(), {.scaled = small, .bucket = small}, Layer::on_white).data(), small);
}

}  // namespace gesso::web
