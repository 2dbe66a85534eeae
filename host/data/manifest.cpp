#include "data/manifest.h"

#include <gesso/error.h>

#include <algorithm>
#include <set>
#include <span>

#include "data/caption_sources.h"
#include "data/caption_warnings.h"
#include "data/inspection.h"
#include "data/markers.h"
#include "data/masks.h"
#include "data/numbered_folders.h"
#include "data/partners.h"
#include "data/reach.h"
#include "data/resolutions.h"
#include "data/side_images.h"
#include "data/validation.h"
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

/// The reason to exclude an image of this size, if there is one. A side that is a square root need not square exactly.
std::string below_minimum(const Dataset& dataset, Size size) {
  if (std::min(size.width, size.height) < dataset.min_side)
    return concat("too small (", size, ") for min_side = ", dataset.min_side);
  if (static_cast<double>(size.area()) + 1e-3 < dataset.min_resolution * dataset.min_resolution)
    return concat("too small (", size, ") for min_resolution = ", dataset.min_resolution);
  return "";
}

/// Adds one dataset to the manifest.
class Scanner {
 public:
  Scanner(const Dataset& dataset, const std::vector<Dataset>& all, const ScanSettings& settings, Manifest& manifest,
          Problems& problems)
      : dataset_(std::make_shared<Dataset>(as_laid_out(dataset))),
        settings_(settings),
        resolution_(dataset.largest_resolution(settings.default_resolution)),
        manifest_(manifest),
        problems_(problems),
        sides_(dataset, all) {
    if (!fs::is_directory(dataset.path)) {
      fail("The dataset ", dataset.path.string(), " is not a folder. Set ", dataset.key,
           ".path to the folder of images.");
    }
    if (const int64_t lowest = dataset.resolutions.empty() ? resolution_ : dataset.resolutions[0];
        lowest < settings.size_multiple) {
      fail(dataset.key, ".resolution ", lowest == resolution_ ? "is " : "has ", lowest,
           ", but this model needs at least ", settings.size_multiple, ".");
    }
  }

  void scan() {
    Files files = sort_files();
    const std::vector<Inspection> found = keep_images(files.images);
    FoundCaptions captions = find_captions(*dataset_, files.images, files.captions);
    std::ranges::copy(captions.problems, std::back_inserter(problems_.lines));
    tables_failed_ = !captions.problems.empty();
    missing_ = dataset_->caption_files.missing;
    if (missing_.empty()) missing_ = !dataset_->captions.trigger.empty() && files.captions.empty() ? "empty" : "stop";

    Masks masks(*dataset_, std::move(files.masks), settings_.cache_folder, manifest_.excluded);
    Partners partners(*dataset_, files.images, settings_, manifest_.excluded);
    const size_t first = manifest_.images.size();
    for (size_t i = 0; i < found.size(); ++i) add(files.images[i], found[i], captions.by_image[i], masks, partners);
    std::ranges::move(captions.unused, std::back_inserter(manifest_.excluded));

    const auto added = std::span(manifest_.images).subspan(first);
    masks.report(added, manifest_.excluded);
    partners.report(manifest_.excluded);
    warn_of_markup(added);
    std::ranges::move(captions.unread, std::back_inserter(unread_));
    warn_of_unread_captions(*dataset_, bare_, unread_, std::ranges::any_of(added, &Image::has_caption));
  }

 private:
  struct Files {
    std::vector<ListedFile> images, captions, masks;
  };

  /// By their names alone.
  Files sort_files() {
    const bool own_masks = holds_own_masks(*dataset_);
    const fs::path skipped =
        dataset_->masks.empty() || is_within(dataset_->path, dataset_->masks) ? "" : dataset_->masks;
    const auto list = dataset_->only_numbered ? list_with_numbered_folders : list_files;
    Files files;
    for (ListedFile& file : list(dataset_->path, skipped, manifest_.excluded)) {
      if (sides_.is_partner(file)) continue;
      if (const std::string reason = out_of_reach(*dataset_, file); !reason.empty()) {
        exclude(file, reason);
        unread_.push_back(std::move(file));
      } else if (const std::string side = sides_.by_name(file); !side.empty() && !holds_captions(*dataset_, file)) {
        exclude(file, side);
      } else if (is_named_as_mask(file)) {
        if (own_masks) {
          files.masks.push_back(std::move(file));
        } else if (!is_own_folder(*dataset_, dataset_->inpaint_masks)) {
          exclude(file, "a mask; set masks to the dataset's own path to use it");
        }
      } else {
        (holds_captions(*dataset_, file) ? files.captions : files.images).push_back(std::move(file));
      }
    }
    return files;
  }

  /// Excludes the other files. A damaged image stays, so that its caption is not reported as a stray.
  std::vector<Inspection> keep_images(std::vector<ListedFile>& files) {
    std::vector<Inspection> all = inspect_files(dataset_->path, files, settings_.cache_folder,
                                                dataset_->alpha_mask ? std::optional(Layer::alpha) : std::nullopt);
    for (const ListedFile& file : files) sides_.add_image(file);
    std::vector<ListedFile> images;
    std::vector<Inspection> found;
    for (size_t i = 0; ListedFile & file : files) {
      Inspection& one = all[i++];
      if (one.verdict == Inspection::unusable) {
        exclude(file, one.reason);
        unread_.push_back(std::move(file));
      } else if (const std::string side = sides_.by_extension(file); !side.empty()) {
        exclude(file, side);
      } else if (dataset_->only_numbered && !has_kohya_extension(file)) {
        exclude(file, R"(kohya passes over this extension, and subfolders is "numbered")");
      } else {
        images.push_back(std::move(file));
        found.push_back(std::move(one));
      }
    }
    files = std::move(images);
    return found;
  }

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

  /// The outermost numbered folder counts. The dataset's own name does only if no subfolder's does, nor `repeats`.
  int64_t repeats_of(const ListedFile& file) {
    const int64_t repeats = dataset_->repeats.value_or(1);
    if (!dataset_->numbered_folders) return repeats;
    if (dataset_->only_numbered) {
      const std::string folder = file.name.substr(0, file.name.find('/'));
      return repeats * (manifest_.numbered_folders[folder] = kohya_repeats(folder).value());
    }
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
      const size_t end_of_number = std::min(folder.find('_'), folder.size() - 1) + 1;
      const bool numbered = dataset_->only_numbered || leading_number(folder);
      return decode_text(trim(folder.substr(numbered ? end_of_number : 0)), "The name of " + folder);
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

  void add(const ListedFile& file, const Inspection& found, const FoundCaption& caption, Masks& masks,
           Partners& partners) {
    const bool is_bare = !caption.text && caption.fault.empty();
    if (const std::string side = is_bare ? sides_.by_twin(file) : ""; !side.empty()) return exclude(file, side);
    const int64_t repeats = repeats_of(file);
    if (repeats == 0) return exclude(file, "its folder's name gives it 0 repeats");
    if (found.verdict == Inspection::damaged) {
      note_damage(file, path(file).string() + ": ", found.reason);
      if (!caption.fault.empty() && !dataset_->excludes_damaged) note_damage(file, "", caption.fault);
      return;
    }
    if (const std::string reason = below_minimum(*dataset_, found.size); !reason.empty()) return exclude(file, reason);
    Image image{
        .path = path(file), .dataset = dataset_, .digest = found.digest, .original = found.size, .repeats = repeats};
    if (!fit_to_resolution(image, resolution_, settings_.size_multiple))
      return exclude(file, concat("too small (", found.size, ") without upscale"));
    for (const std::string& fault : {caption.fault, masks.attach(image, file, found), partners.attach(image, file)}) {
      if (!fault.empty()) return note_damage(file, "", fault);
    }
    if (is_bare) bare_.push_back(file);
    const auto text = caption.text ? caption.text : stand_in_caption(file);
    if (!text) return;
    if (const size_t markers = count_markers(*text); markers * dataset_->captions.trigger.size() > longest_caption) {
      return note_damage(file, path(file).string() + ": ",
                         concat("with the trigger at its ", markers, " markers, the caption is longer than ",
                                longest_caption >> 10, " KiB. Shorten it."));
    }
    image.caption = *text;
    image.has_caption = caption.text.has_value();
    manifest_.images.push_back(std::move(image));
  }

  std::shared_ptr<const Dataset> dataset_;
  const ScanSettings& settings_;
  int64_t resolution_;
  Manifest& manifest_;
  Problems& problems_;
  SideImages sides_;
  std::string missing_;  ///< `captions.missing`, with "auto" settled
  bool tables_failed_ = false;
  std::vector<ListedFile> bare_, unread_;  ///< images without a caption, and files that may be theirs
};

}  // namespace

std::vector<Size> Image::input_sizes() const {
  std::vector<Size> sizes;
  std::ranges::transform(inputs, std::back_inserter(sizes), &Partner::bucket);
  return sizes;
}

int64_t Image::pixels() const {
  int64_t all = bucket.area();
  for (const Partner& input : inputs) all += input.bucket.area();
  return all;
}

std::vector<std::reference_wrapper<const Image>> Manifest::images_once() const {
  std::vector<std::reference_wrapper<const Image>> once;
  std::ranges::remove_copy(images, std::back_inserter(once), true, &Image::lower_resolution);
  return once;
}

std::string InputRules::describe() const {
  if (most == 0) return model + " takes no input image";
  return concat(model, " takes ", least == most ? "" : (least == 0 ? "up to " : concat(least, " to ")),
                counted(most, "input image"));
}

std::optional<int64_t> leading_number(const std::string& folder) {
  const size_t digits = folder.find_first_not_of("0123456789");
  return digits >= 1 && digits <= 3 && folder[digits] == '_' ? std::optional(std::stoll(folder)) : std::nullopt;
}

Manifest scan_datasets(const std::vector<Dataset>& datasets, const ScanSettings& settings) {
  Manifest manifest;
  Problems problems;
  for (const Dataset& dataset : datasets) {
    const size_t first = manifest.images.size();
    const size_t first_excluded = manifest.excluded.size();
    const size_t known_problems = problems.lines.size();
    Scanner(dataset, datasets, settings, manifest, problems).scan();
    if (problems.lines.size() > known_problems) continue;
    if (manifest.images.size() == first) {
      const auto example = std::span(manifest.excluded).subspan(first_excluded);
      fail("The dataset ", dataset.path.string(), " has no image to train on",
           example.empty() ? "" : concat(" (", example[0].path.filename().string(), ": ", example[0].reason, ")"),
           ". Put images there, each with a .txt caption.");
    }
  }
  problems.report();
  choose_validation(manifest);
  int64_t samples = 0;
  for (const Image& image : manifest.images) {
    samples +=
        std::min(image.repeats, 1000 * most_samples) * std::max<int64_t>(1, std::ssize(image.dataset->resolutions));
  }
  if (samples > most_samples)
    fail("An epoch would have ", samples, " samples, and the limit is ", most_samples, ". Lower the repeats.");
  add_lower_resolutions(manifest, settings.size_multiple);
  return manifest;
}

}  // namespace gesso
