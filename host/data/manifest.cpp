#include "data/manifest.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <span>

#include "data/buckets.h"
#include "data/picture_codec.h"
#include "files/digest.h"
#include "files/mapped_file.h"
#include "files/text_file.h"
#include "util/text.h"

namespace gesso {
namespace {

std::string extension(const fs::path& file) { return ascii_lowercase(file.extension()); }

bool is_picture(const fs::path& file) {
  static const std::set<std::string> extensions{".jpg",  ".jpeg", ".jfif", ".png",  ".webp", ".tif",
                                                ".tiff", ".avif", ".heic", ".heif", ".jxl",  ".gif"};
  return extensions.contains(extension(file));
}

bool is_caption(const fs::path& file) { return extension(file) == ".txt" || extension(file) == ".caption"; }

bool is_litter(const fs::path& path) {
  const std::string name = ascii_lowercase(path.filename());
  return name.starts_with('.') || name == "thumbs.db" || name == "desktop.ini" || name == "__macosx" ||
         name.ends_with(":zone.identifier");
}

/// Sorted. Links are followed, and each folder is entered once.
void list_files(const fs::path& folder, std::set<fs::path>& entered, std::set<fs::path>& files) {
  if (!entered.insert(fs::canonical(folder)).second) return;
  std::error_code error;
  const std::set<fs::path> entries(fs::directory_iterator(folder, error), {});
  if (error) fail("Cannot read the folder ", folder.string(), ": ", error.message(), ". Check its permissions.");
  for (const fs::path& entry : entries) {
    if (is_litter(entry)) continue;
    if (fs::is_directory(entry, error)) {
      list_files(entry, entered, files);
    } else {
      files.insert(entry);
    }
  }
}

/// The lines, trimmed and joined with spaces.
std::string read_caption(const fs::path& file) {
  std::istringstream text(read_text(file));
  std::vector<std::string> lines;
  for (std::string line; std::getline(text, line);) {
    if (!trim(line).empty()) lines.emplace_back(trim(line));
  }
  return join(lines, " ");
}

Size measure(const fs::path& file) {
  const MappedFile contents(file);
  try {
    return picture_codec().measure(contents.bytes());
  } catch (const Error& error) {
    fail(file.string(), ": ", error.what());
  }
}

fs::path stem(fs::path file) { return file.replace_extension(); }

/// By their paths within the folder, without the extension.
std::map<fs::path, fs::path> list_masks(const fs::path& folder) {
  std::set<fs::path> entered;
  std::set<fs::path> files;
  if (!folder.empty() && !fs::is_directory(folder))
    fail("The masks ", folder.string(), " are not a folder. Check that path.");
  if (!folder.empty()) list_files(folder, entered, files);
  std::map<fs::path, fs::path> masks;
  for (const fs::path& file : files) {
    if (is_picture(file)) masks[stem(file.lexically_relative(folder))] = file;
  }
  return masks;
}

fs::path mask_of(const Picture& picture, const Dataset& dataset, const std::map<fs::path, fs::path>& masks) {
  if (dataset.masks.empty()) return dataset.alpha_mask ? picture.path : fs::path();
  const fs::path name = stem(picture.path.lexically_relative(dataset.path));
  if (!masks.contains(name))
    fail(picture.path.string(), ": it has no mask. Save one as ", (dataset.masks / name).string(), ".png");
  const Size size = measure(masks.at(name));
  const double aspects = static_cast<double>(size.width * picture.original.height) /
                         static_cast<double>(size.height * picture.original.width);
  if (std::fabs(std::log(aspects)) > 0.03)
    fail(masks.at(name).string(), ": it is ", size, ", which is not the shape of its picture (", picture.original, ")");
  return masks.at(name);
}

/// The choice goes by a digest of each name, so it holds for any seed, and mostly survives adding pictures.
void hold_out(const Dataset& dataset, std::span<Picture> pictures) {
  const double wanted =
      dataset.holdout < 1 ? std::ceil(dataset.holdout * static_cast<double>(pictures.size()) - 1e-9) : dataset.holdout;
  const auto count = static_cast<size_t>(std::max(0.0, wanted));
  if (count == 0 || pictures.empty()) return;
  if (count >= pictures.size()) {
    fail("The holdout of ", dataset.path.string(), " takes ", count, " of its ",
         counted(std::ssize(pictures), "picture"), ", which leaves none to train on. Lower it.");
  }
  std::map<std::string, Picture*> ranked;
  for (Picture& picture : pictures) ranked[digest(picture.path.lexically_relative(dataset.path).string())] = &picture;
  std::for_each_n(ranked.begin(), count, [](const auto& entry) { entry.second->repeats = 0; });
}

void scan(const Dataset& dataset, int64_t resolution, int64_t multiple, Manifest& manifest,
          std::vector<std::string>& problems) {
  std::set<fs::path> entered;
  std::set<fs::path> files;
  list_files(dataset.path, entered, files);
  if (!dataset.masks.empty())
    std::erase_if(files, [&](const fs::path& file) { return is_within(file, dataset.masks); });
  const auto masks = list_masks(dataset.masks);
  std::map<fs::path, fs::path> captions;  // .txt wins over .caption
  for (const fs::path& file : files) {
    if (is_caption(file) && (extension(file) == ".txt" || !captions.contains(stem(file)))) captions[stem(file)] = file;
  }

  std::set<fs::path> used_captions;
  for (const fs::path& file : files) {
    if (!is_picture(file)) continue;
    try {
      Picture picture{.path = file,
                      .original = measure(file),
                      .repeats = dataset.repeats,
                      .captions = dataset.captions,
                      .weight = dataset.weight,
                      .regularizes = dataset.regularize};
      picture.mask = mask_of(picture, dataset, masks);
      const auto caption = captions.find(stem(file));
      if (caption == captions.end())
        fail(file.string(), ": it has no caption. Write one in ", stem(file).filename().string(), ".txt");
      picture.caption = read_caption(*used_captions.insert(caption->second).first);
      if (const auto bucket = choose_bucket(picture.original, resolution, multiple, dataset.upscale)) {
        picture.bucket = *bucket;
        manifest.pictures.push_back(std::move(picture));
      } else {
        manifest.excluded.push_back(
            {.path = file, .reason = concat("too small (", picture.original, ") without upscale")});
      }
    } catch (const Error& error) {
      problems.emplace_back(error.what());
    }
  }
  for (const fs::path& file : files) {
    if (is_picture(file) || used_captions.contains(file)) continue;
    manifest.excluded.push_back(
        {.path = file,
         .reason = is_caption(file) ? "a caption that no picture uses" : "not a picture format that Gesso reads"});
  }
}

}  // namespace

Manifest scan_datasets(const std::vector<Dataset>& datasets, int64_t default_resolution, int64_t size_multiple) {
  picture_codec();  // if it is missing, that is not each picture's fault
  Manifest manifest;
  std::vector<std::string> problems;
  for (size_t i = 0; i < datasets.size(); ++i) {
    const Dataset& dataset = datasets[i];
    const int64_t resolution = dataset.resolution.value_or(default_resolution);
    if (!fs::is_directory(dataset.path)) {
      fail("The dataset ", dataset.path.string(), " is not a folder. Set data.", i, ".path to the folder of pictures.");
    }
    if (resolution < size_multiple)
      fail("data.", i, ".resolution is ", resolution, ", but this model needs at least ", size_multiple, ".");
    const size_t before = manifest.pictures.size() + problems.size();
    const size_t first = manifest.pictures.size();
    scan(dataset, resolution, size_multiple, manifest, problems);
    if (problems.empty()) hold_out(dataset, std::span(manifest.pictures).subspan(first));
    if (manifest.pictures.size() + problems.size() == before) {
      fail("The dataset ", dataset.path.string(), " has no picture to train on",
           manifest.excluded.empty() ? ""
                                     : concat(" (", manifest.excluded.back().path.filename().string(), ": ",
                                              manifest.excluded.back().reason, ")"),
           ". Put pictures there, each with a .txt caption.");
    }
  }
  report_data_problems(problems);
  return manifest;
}

void report_data_problems(const std::vector<std::string>& problems) {
  if (problems.empty()) return;
  fail("The data has ", counted(std::ssize(problems), "problem"),
       ". Mend these files, or move them out of the dataset:\n  ", join_some(problems, 100, "\n  "));
}

}  // namespace gesso
