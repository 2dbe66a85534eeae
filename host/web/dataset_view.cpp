#include "data/image_codec.h"
#include "data/manifest.h"
#include "data/variants.h"
#include "files/mapped_file.h"
#include "trainables/trainables.h"
#include "util/text.h"
#include "web/form.h"

namespace gesso::web {

// What would stop a run is shown as excluded, so that the rest can be seen.
Json Form::dataset(const Checked& checked) const {
  std::unique_lock lock(using_catalog_);
  Config config = load_config(Document(checked.folder / "gesso.toml", checked.toml), catalog_, Need::model);
  const ModelInfo info = open_model(config).info();
  lock.unlock();
  for (Dataset& dataset : config.data) {
    dataset.excludes_damaged = true;
    if (dataset.caption_files.missing.empty() || dataset.caption_files.missing == "stop")
      dataset.caption_files.missing = "empty";
  }
  const Manifest manifest = scan_datasets(
      config.data,
      {.default_resolution = info.resolution, .size_multiple = info.size_multiple, .cache_folder = config.cache_dir});

  Json images = Json::array();
  for (const Image& image : manifest.images) {
    const Framing framing = frame(image.original, image.bucket);
    const auto pair = [](Size size) { return Json{size.width, size.height}; };
    images.push_back({{"path", image.path.string()},
                      {"digest", image.digest.substr(0, 8)},
                      {"caption", join(whole_captions(image), "\n")},
                      {"has_caption", image.has_caption},
                      {"repeats", image.repeats},
                      {"moves", image.dataset->random_crop},
                      {"size", pair(image.original)},
                      {"bucket", pair(image.bucket)},
                      {"scaled", pair(framing.scaled)}});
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
