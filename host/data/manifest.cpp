#include "data/manifest.h"

#include <algorithm>
#include <set>

#include "data/buckets.h"
#include "data/picture_codec.h"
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

void scan(const Dataset& dataset, int64_t resolution, int64_t multiple, Manifest& manifest,
          std::vector<std::string>& problems) {
  std::set<fs::path> entered;
  std::set<fs::path> files;
  list_files(dataset.path, entered, files);
  const auto stem = [](fs::path file) { return file.replace_extension(); };
  std::map<fs::path, fs::path> captions;  // .txt wins over .caption
  for (const fs::path& file : files) {
    if (is_caption(file) && (extension(file) == ".txt" || !captions.contains(stem(file)))) captions[stem(file)] = file;
  }

  std::set<fs::path> used_captions;
  for (const fs::path& file : files) {
    if (!is_picture(file)) continue;
    try {
      Picture picture{.path = file, .original = measure(file), .repeats = dataset.repeats};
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
    scan(dataset, resolution, size_multiple, manifest, problems);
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
