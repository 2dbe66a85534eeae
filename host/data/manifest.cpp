#include "data/manifest.h"

#include <gesso/error.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <span>

#include "data/buckets.h"
#include "data/caption_sources.h"
#include "data/inspection.h"
#include "files/digest.h"
#include "files/text_file.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr int64_t most_samples = 100'000'000;

struct Problems {
  std::vector<std::string> lines;  ///< each starts with a path
  std::set<std::string> ways_on;   ///< settings that would pass over some of them

  void report() const {
    if (lines.empty()) return;
    fail("The data has ", counted(std::ssize(lines), "problem"),
         ". Mend these files, or move them out of the dataset:\n  ", join(lines, "\n  "),
         ways_on.empty() ? "" : "\nOr set " + join({ways_on.begin(), ways_on.end()}, ", and ") + ".");
  }
};

/// OneTrainer keeps a picture's mask beside it, with this after its name.
constexpr std::string_view mask_suffix = "-masklabel";

/// The choice goes by a digest of each name, so it holds for any seed, and mostly survives adding pictures.
void hold_out(const Dataset& dataset, std::span<Picture> pictures) {
  const double wanted =
      dataset.holdout < 1 ? std::ceil(dataset.holdout * static_cast<double>(pictures.size()) - 1e-9) : dataset.holdout;
  const auto count = static_cast<size_t>(std::max(0.0, wanted));
  if (count == 0) return;
  if (count >= pictures.size()) {
    fail("The holdout of ", dataset.path.string(), " takes ", count, " of its ",
         counted(std::ssize(pictures), "picture"), ", which leaves none to train on. Lower it.");
  }
  std::map<std::string, Picture*> ranked;
  for (Picture& picture : pictures) ranked[digest(picture.path.lexically_relative(dataset.path).string())] = &picture;
  std::for_each_n(ranked.begin(), count, [](const auto& entry) { entry.second->repeats = 0; });
}

/// Adds one dataset to the manifest.
class Scanner {
 public:
  Scanner(const Dataset& dataset, const ScanSettings& settings, Manifest& manifest, Problems& problems)
      : dataset_(std::make_shared<Dataset>(dataset)),
        settings_(settings),
        resolution_(dataset.resolution.value_or(settings.default_resolution)),
        manifest_(manifest),
        problems_(problems) {
    if (!fs::is_directory(dataset.path)) {
      fail("The dataset ", dataset.path.string(), " is not a folder. Set ", dataset.key,
           ".path to the folder of pictures.");
    }
    if (resolution_ < settings.size_multiple)
      fail(dataset.key, ".resolution is ", resolution_, ", but this model needs at least ", settings.size_multiple,
           ".");
  }

  void scan() {
    std::vector<ListedFile> files;
    std::vector<ListedFile> caption_files;
    std::vector<ListedFile> masks;
    for (ListedFile& file : list_files(dataset_->path, holds_masks() ? "" : dataset_->masks, manifest_.excluded)) {
      if (!dataset_->subfolders && file.name.find('/') != std::string::npos) {
        exclude(file, "in a subfolder, and subfolders is false");
      } else if (file.stem().ends_with(mask_suffix)) {
        holds_masks() ? masks.push_back(std::move(file))
                      : exclude(file, "a mask; set masks to the dataset's own path to use it");
      } else {
        (holds_captions(*dataset_, file) ? caption_files : files).push_back(std::move(file));
      }
    }

    // A damaged picture is paired too, so that its caption is not reported as a stray.
    std::vector<ListedFile> pictures;
    std::vector<Inspection> found;
    for (size_t i = 0; Inspection & one : inspect_files(dataset_->path, files, settings_.cache_folder)) {
      ListedFile& file = files[i++];
      if (one.verdict == Inspection::unusable) {
        exclude(file, one.reason);
        continue;
      }
      pictures.push_back(std::move(file));
      found.push_back(std::move(one));
    }
    FoundCaptions captions = find_captions(*dataset_, pictures, caption_files);
    std::ranges::copy(captions.problems, std::back_inserter(problems_.lines));
    tables_failed_ = !captions.problems.empty();
    missing_ = dataset_->caption_files.missing;
    if (missing_.empty()) missing_ = !dataset_->captions.trigger.empty() && caption_files.empty() ? "empty" : "stop";

    inspect_masks(std::move(masks));
    for (size_t i = 0; i < pictures.size(); ++i) add(pictures[i], found[i], captions.by_picture[i]);
    std::ranges::move(captions.unused, std::back_inserter(manifest_.excluded));
  }

 private:
  bool holds_masks() const { return dataset_->masks == dataset_->path; }
  fs::path path(const ListedFile& file) const { return dataset_->path / file.name; }
  void exclude(const ListedFile& file, const std::string& reason) {
    manifest_.excluded.push_back({path(file), reason});
  }

  /// `culprit` starts the line, if the fault does not name its own file.
  void note_damage(const ListedFile& file, const std::string& culprit, const std::string& fault) {
    if (dataset_->excludes_damaged) return exclude(file, fault);
    problems_.lines.push_back(culprit + fault);
    problems_.ways_on.insert(dataset_->key + ".damaged = \"exclude\"");
  }

  void inspect_masks(std::vector<ListedFile> files) {
    if (dataset_->masks.empty()) return;
    if (!fs::is_directory(dataset_->masks))
      fail("The masks ", dataset_->masks.string(), " are not a folder. Check that path.");
    if (!holds_masks()) files = list_files(dataset_->masks, {}, manifest_.excluded);
    for (size_t i = 0; Inspection & one : inspect_files(dataset_->masks, files, settings_.cache_folder, "masks")) {
      const ListedFile& file = files[i++];
      if (one.verdict != Inspection::unusable) masks_[file.stem()] = {dataset_->masks / file.name, std::move(one)};
    }
  }

  /// Returns what is wrong with it, if anything is.
  std::string attach_mask(Picture& picture, const ListedFile& file) const {
    if (dataset_->masks.empty()) return "";
    const auto entry = masks_.find(concat(file.stem(), holds_masks() ? mask_suffix : ""));
    if (entry == masks_.end() && holds_masks()) return "";
    if (entry == masks_.end())
      return concat(picture.path.string(), ": it has no mask. Save one as ", (dataset_->masks / file.stem()).string(),
                    ".png");
    const auto& [mask, found] = entry->second;
    if (found.verdict == Inspection::damaged) return concat(mask, ": ", found.reason);
    const double aspects = static_cast<double>(found.size.width * picture.original.height) /
                           static_cast<double>(found.size.height * picture.original.width);
    if (std::fabs(std::log(aspects)) > 0.03)
      return concat(mask, ": it is ", found.size, ", which is not the shape of its picture (", picture.original, ")");
    picture.mask = mask;
    picture.mask_digest = found.digest;
    return "";
  }

  /// The outermost numbered folder counts. The dataset's own name does only if no subfolder's does, nor `repeats`.
  int64_t repeats_of(const ListedFile& file) {
    const int64_t repeats = dataset_->repeats.value_or(1);
    if (!dataset_->numbered_folders) return repeats;
    std::vector<std::string> folders = split(file.name.substr(0, file.name.rfind('/') + 1), "/");
    if (!dataset_->repeats) folders.push_back(dataset_->path.filename());
    for (const std::string& folder : folders) {
      if (const auto number = leading_number(folder)) return repeats * (manifest_.numbered_folders[folder] = *number);
    }
    return repeats;
  }

  std::optional<std::string> stand_in_caption(const ListedFile& file) {
    if (missing_ == "empty" || !dataset_->caption_files.fallback.empty()) return dataset_->caption_files.fallback;
    if (missing_ == "filename")
      return decode_text(join(split(fs::path(file.stem()).filename().string(), "_"), " "), "The name of " + file.name);
    if (missing_ == "folder") {
      const std::string folder = path(file).parent_path().filename();
      return decode_text(leading_number(folder) ? folder.substr(folder.find('_') + 1) : folder,
                         "The name of " + folder);
    }
    if (missing_ == "exclude") {
      exclude(file, "it has no caption");
    } else if (!tables_failed_) {
      const std::string& extension = dataset_->caption_files.extension;
      problems_.lines.push_back(concat(path(file).string(), ": it has no caption. Write one in ",
                                       fs::path(file.stem()).filename().string(),
                                       extension.empty() ? ".txt" : extension));
      problems_.ways_on.insert(dataset_->key + R"(.captions.missing to "exclude", "empty" or "folder")");
    }
    return std::nullopt;
  }

  void add(const ListedFile& file, const Inspection& found, const FoundCaption& caption) {
    const int64_t repeats = repeats_of(file);
    if (repeats == 0) return exclude(file, "its folder's name gives it 0 repeats");
    if (found.verdict == Inspection::damaged) {
      note_damage(file, path(file).string() + ": ", found.reason);
      if (!caption.fault.empty() && !dataset_->excludes_damaged) note_damage(file, "", caption.fault);
      return;
    }
    const auto bucket = choose_bucket(found.size, resolution_, settings_.size_multiple, dataset_->upscale);
    if (!bucket) return exclude(file, concat("too small (", found.size, ") without upscale"));
    Picture picture{.path = path(file),
                    .dataset = dataset_,
                    .digest = found.digest,
                    .original = found.size,
                    .bucket = *bucket,
                    .repeats = repeats};
    const std::string mask_fault = attach_mask(picture, file);
    if (!caption.fault.empty()) return note_damage(file, "", caption.fault);
    if (!mask_fault.empty()) return note_damage(file, "", mask_fault);
    const auto text = caption.text ? caption.text : stand_in_caption(file);
    if (!text) return;
    picture.caption = *text;
    picture.has_caption = caption.text.has_value();
    manifest_.pictures.push_back(std::move(picture));
  }

  std::shared_ptr<const Dataset> dataset_;
  const ScanSettings& settings_;
  int64_t resolution_;
  Manifest& manifest_;
  Problems& problems_;
  std::string missing_;  ///< `captions.missing`, with "auto" settled
  bool tables_failed_ = false;
  std::map<std::string, std::pair<std::string, Inspection>> masks_;  ///< by stem, with the file
};

}  // namespace

std::optional<int64_t> leading_number(const std::string& folder) {
  const size_t digits = folder.find_first_not_of("0123456789");
  return digits >= 1 && digits <= 3 && folder[digits] == '_' ? std::optional(std::stoll(folder)) : std::nullopt;
}

Manifest scan_datasets(const std::vector<Dataset>& datasets, const ScanSettings& settings) {
  Manifest manifest;
  Problems problems;
  for (const Dataset& dataset : datasets) {
    const size_t first = manifest.pictures.size();
    const size_t first_excluded = manifest.excluded.size();
    const size_t known_problems = problems.lines.size();
    Scanner(dataset, settings, manifest, problems).scan();
    if (problems.lines.size() > known_problems) continue;
    if (manifest.pictures.size() == first) {
      const auto example = std::span(manifest.excluded).subspan(first_excluded);
      fail("The dataset ", dataset.path.string(), " has no picture to train on",
           example.empty() ? "" : concat(" (", example[0].path.filename().string(), ": ", example[0].reason, ")"),
           ". Put pictures there, each with a .txt caption.");
    }
    hold_out(dataset, std::span(manifest.pictures).subspan(first));
  }
  problems.report();
  int64_t samples = 0;
  for (const Picture& picture : manifest.pictures) samples += picture.repeats;
  if (samples > most_samples)
    fail("An epoch would have ", samples, " samples, and the limit is ", most_samples, ". Lower the repeats.");
  return manifest;
}

}  // namespace gesso
