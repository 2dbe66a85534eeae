#include "data/manifest.h"
#include "data/picture_codec.h"
#include "data/variants.h"
#include "files/mapped_file.h"
#include "model/pipeline.h"
#include "util/text.h"
#include "web/form.h"

namespace gesso::web {

// What would stop a run is shown as excluded, so that the rest can be seen.
Json Form::dataset(const Checked& checked) const {
  std::unique_lock lock(using_catalog_);
  Config config = load_config(Document(checked.folder / "gesso.toml", checked.toml), catalog_, Need::model);
  const ModelInfo info = Pipeline(config).info();
  lock.unlock();
  for (Dataset& dataset : config.data) {
    dataset.excludes_damaged = true;
    if (dataset.caption_files.missing.empty() || dataset.caption_files.missing == "stop")
      dataset.caption_files.missing = "empty";
  }
  const Manifest manifest = scan_datasets(
      config.data,
      {.default_resolution = info.resolution, .size_multiple = info.size_multiple, .cache_folder = config.cache_dir});

  Json pictures = Json::array();
  for (const Picture& picture : manifest.pictures) {
    const Framing framing = frame(picture.original, picture.bucket);
    const auto pair = [](Size size) { return Json{size.width, size.height}; };
    pictures.push_back({{"path", picture.path.string()},
                        {"digest", picture.digest.substr(0, 8)},
                        {"caption", join(whole_captions(picture), "\n")},
                        {"has_caption", picture.has_caption},
                        {"repeats", picture.repeats},
                        {"moves", picture.dataset->random_crop},
                        {"size", pair(picture.original)},
                        {"bucket", pair(picture.bucket)},
                        {"scaled", pair(framing.scaled)}});
  }
  Json excluded = Json::array();
  for (const auto& [path, reason] : manifest.excluded)
    excluded.push_back({{"path", path.string()}, {"reason", reason}});
  return {{"pictures", pictures}, {"excluded", excluded}};
}

std::string thumbnail(const fs::path& file) {
  constexpr double side = 320;
  const MappedFile contents(file);
  const auto size = picture_codec().measure(contents.bytes());
  if (!size || size->area() > most_pixels) fail(file.string(), " is not a picture that can be shown.");
  const double scale = std::min(1.0, side / static_cast<double>(std::max(size->width, size->height)));
  const auto scaled = [&](int64_t length) {
    return std::max<int64_t>(1, std::llround(scale * static_cast<double>(length)));
  };
  const Size small{.width = scaled(size->width), .height = scaled(size->height)};
  return picture_codec().encode_png(
      picture_codec().decode(contents.bytes(), {.scaled = small, .bucket = small}, Layer::on_white).data(), small);
}

}  // namespace gesso::web
