#include "data/inspection.h"

#include <gesso/error.h>
#include <gesso/log.h>

#include <set>
#include <unordered_map>

#include "data/in_parallel.h"
#include "files/atomic_write.h"
#include "files/digest.h"
#include "files/mapped_file.h"

namespace gesso {
namespace {

constexpr int64_t widest_aspect = 32;
/// Raise it with any change to which images are good, or to what is kept of them.
constexpr int memory_version = 2;

/// These are TIFF files by content, in which a TIFF reader finds only a preview.
bool is_named_as_raw(const ListedFile& file) {
  static const std::set<std::string> extensions{".3fr", ".arw", ".cr2", ".dng", ".erf", ".iiq", ".kdc",
                                                ".mos", ".nef", ".nrw", ".pef", ".sr2", ".srw"};
  return extensions.contains(file.extension());
}

Inspection inspect(const fs::path& folder, const ListedFile& file, std::optional<Layer> mask) {
  if (is_named_as_raw(file)) return {.reason = "a camera's raw file; develop it first"};
  const Inspection::Verdict if_bad = is_named_as_image(file) ? Inspection::damaged : Inspection::unusable;
  try {
    const MappedFile mapped(folder / file.name);
    if (mapped.bytes().empty()) fail("the file is empty");
    const std::optional<Size> size = image_codec().measure(mapped.bytes());
    if (!size) fail("it is not a ", image_formats, " image");
    if (size->area() > most_pixels)
      return {.reason = concat("too large (", *size, "): the limit is ", most_pixels / 1'000'000, " megapixels")};
    if (std::max(size->width, size->height) > widest_aspect * std::min(size->width, size->height))
      return {.reason = concat("too narrow (", *size, "): the limit is ", widest_aspect, " to 1")};
    image_codec().verify(mapped.bytes());
    return {.verdict = Inspection::image,
            .size = *size,
            .digest = digest(mapped.bytes()),
            .mask = mask ? image_codec().survey(mapped.bytes(), *mask) : MaskTraits()};
  } catch (const Error& error) {
    return {.verdict = if_bad, .reason = error.what()};
  }
}

/// A file with a digest of the rest, and then a line for each image: its key, its width, height, digest and traits.
class Memory {
 public:
  explicit Memory(fs::path file) : file_(std::move(file)) {
    std::error_code absent;
    if (!fs::is_regular_file(file_, absent)) return;
    const MappedFile mapped(file_);
    const std::string_view lines = mapped.bytes().substr(mapped.bytes().find('\n') + 1);
    if (!mapped.bytes().starts_with(digest(lines))) return;
    std::istringstream words{std::string(lines)};
    Inspection found{.verdict = Inspection::image};
    auto& [white, dark, black_on_clear, as_seen] = found.mask;
    for (std::string key; words >> key >> found.size.width >> found.size.height >> found.digest >> white >> dark >>
                          black_on_clear >> as_seen;)
      known_[key] = found;
  }

  const Inspection* find(const ListedFile& file) const {
    const auto entry = file.stamp.empty() ? known_.end() : known_.find(key(file));
    return entry != known_.end() ? &entry->second : nullptr;
  }

  void write(const std::vector<ListedFile>& files, const std::vector<Inspection>& results) const {
    std::ostringstream lines;
    for (size_t i = 0; i < files.size(); ++i) {
      const Inspection& one = results[i];
      if (one.verdict != Inspection::image || files[i].stamp.empty()) continue;
      lines << key(files[i]) << ' ' << one.size.width << ' ' << one.size.height << ' ' << one.digest;
      for (const bool trait : {one.mask.white, one.mask.dark, one.mask.black_on_clear, one.mask.as_seen})
        lines << ' ' << trait;
      lines << '\n';
    }
    try {
      write_file(file_, digest(lines.view()) + "\n" + lines.str());
    } catch (const Error& error) {
      log::warn(concat("The images will have to be checked again next time. ", error.what()));
    }
  }

 private:
  static std::string key(const ListedFile& file) { return digest(file.stamp + file.name); }

  fs::path file_;
  std::unordered_map<std::string, Inspection> known_;
};

}  // namespace

bool is_named_as_image(const ListedFile& file) {
  static const std::set<std::string> extensions{".jpg",  ".jpeg", ".jpe",  ".jfif", ".png", ".apng", ".webp", ".tif",
                                                ".tiff", ".avif", ".heic", ".heif", ".hif", ".jxl",  ".gif",  ".bmp",
                                                ".tga",  ".ppm",  ".pgm",  ".pnm",  ".jp2", ".j2k"};
  return extensions.contains(file.extension());
}

Inspection inspect_file(const fs::path& file) {
  image_codec();
  return inspect(file.parent_path(), {.name = file.filename()}, std::nullopt);
}

std::vector<Inspection> inspect_files(const fs::path& folder, const std::vector<ListedFile>& files,
                                      const fs::path& cache_folder, std::optional<Layer> mask) {
  const std::string part = concat(" ", memory_version, " ", static_cast<int>(mask.value_or(Layer::on_white)));
  const Memory memory(cache_folder / "v1/pictures" / digest(fs::canonical(folder).string() + part));
  std::vector<Inspection> results(files.size());
  std::vector<size_t> unknown;
  for (size_t i = 0; i < files.size(); ++i) {
    const Inspection* known = memory.find(files[i]);
    known != nullptr ? void(results[i] = *known) : unknown.push_back(i);
  }
  if (!unknown.empty()) image_codec();  // if it is missing, that is not each image's fault

  work_in_parallel(
      "Checking images", unknown.size(),
      [&](size_t i) { results[unknown[i]] = inspect(folder, files[unknown[i]], mask); },
      [&] { memory.write(files, results); });
  return results;
}

}  // namespace gesso
