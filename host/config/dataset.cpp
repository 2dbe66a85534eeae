#include "config/dataset.h"

#include <cmath>

#include "config/check.h"
#include "files/text_file.h"
#include "util/text.h"

namespace gesso {
namespace {

/// Empty if it is not set, or "auto".
std::string word(const Options& options, const char* key) {
  const auto* text = options.find<std::string>(key);
  return text != nullptr && *text != "auto" ? *text : "";
}

std::optional<int64_t> whole_number(const Options& options, const char* key) {
  const auto* value = options.find<int64_t>(key);
  return value != nullptr ? std::optional(*value) : std::nullopt;
}

std::vector<int64_t> whole_numbers(const Options& options, const char* key) {
  if (const auto one = whole_number(options, key)) return {*one};
  const auto* list = options.find<std::vector<double>>(key);
  return list != nullptr ? std::vector<int64_t>(list->begin(), list->end()) : std::vector<int64_t>();
}

CaptionFiles caption_files_from(const Table& table, const Options& options) {
  CaptionFiles files{.extension = ascii_lowercase(word(options, "captions.extension")),
                     .encoding = word(options, "captions.encoding"),
                     .column = word(options, "captions.column"),
                     .table = word(options, "captions.table"),
                     .missing = word(options, "captions.missing"),
                     .fallback = join(split(word(options, "captions.fallback"), "\r\n"), "\n")};
  if (!files.fallback.empty() && !files.missing.empty()) {
    table.reject("captions.fallback", table.path("captions.missing"), " and ", table.path("captions.fallback"),
                 " both say what an image without a caption gets. Keep one.");
  }
  if (!files.extension.empty() && !files.extension.starts_with('.')) files.extension = concat(".", files.extension);
  if (!files.encoding.empty() && !is_known_encoding(files.encoding)) {
    table.reject("captions.encoding", table.path("captions.encoding"), " is \"", files.encoding,
                 "\", but should be a name such as \"cp1252\", \"cp932\" or \"gbk\". `iconv -l` lists them all.");
  }
  return files;
}

}  // namespace

std::vector<std::pair<std::string, fs::path>> Dataset::side_folders() const {
  std::vector<std::pair<std::string, fs::path>> all{
      {"masks", masks}, {"inpaint_masks", inpaint_masks}, {"rejected", rejected}};
  for (const fs::path& folder : inputs) all.emplace_back("inputs", folder);
  std::erase_if(all, [](const auto& entry) { return entry.second.empty(); });
  return all;
}

Dataset dataset_from(const Table& table, const Options& options) {
  if (!table.values.contains("path"))
    table.reject("path", table.path("path"), " is missing. Set it to the folder of images.");
  const auto* trigger = options.find<std::string>("trigger");
  const std::string lines = word(options, "captions.lines");
  Dataset dataset{
      .key = table.key,
      .path = options.get<std::string>("path"),
      .resolutions = whole_numbers(options, "resolution"),
      .buckets = options.get<bool>("buckets"),
      .repeats = whole_number(options, "repeats"),
      .subfolders = !word(options, "subfolders").empty() || options.get<bool>("subfolders"),
      .numbered_folders = options.get<bool>("numbered_folders"),
      .only_numbered = word(options, "subfolders") == "numbered",
      .min_resolution = options.get<double>("min_resolution"),
      .min_side = options.get<int64_t>("min_side"),
      .upscale = options.get<bool>("upscale"),
      .random_crop = word(options, "crop") == "random",
      .flip = options.get<bool>("flip"),
      .excludes_damaged = word(options, "damaged") == "exclude",
      .weight = options.get<double>("weight"),
      .regularize = options.get<bool>("regularize"),
      .masks = word(options, "masks"),
      .alpha_mask = options.get<bool>("alpha_mask"),
      .inputs = given_paths(options, "inputs"),
      .input_dropout = options.get<double>("input_dropout"),
      .inpaint_masks = word(options, "inpaint_masks"),
      .rejected = word(options, "rejected"),
      .holdout = options.get<double>("holdout"),
      .captions = {.trigger = trigger != nullptr ? join(split(*trigger, ",\n")) : "",
                   .trigger_anywhere = options.get<bool>("captions.trigger_anywhere"),
                   .lines = lines == "join" ? CaptionRules::joined
                                            : (lines == "first" ? CaptionRules::first : CaptionRules::alternatives),
                   .shuffle = options.get<bool>("captions.shuffle"),
                   .keep = options.get<int64_t>("captions.keep"),
                   .dropout = options.get<double>("captions.dropout"),
                   .tag_dropout = options.get<double>("captions.tag_dropout")},
      .caption_files = caption_files_from(table, options)};
  if (CaptionFiles& files = dataset.caption_files;
      dataset.only_numbered && files.missing.empty() && files.fallback.empty())
    files.missing = "folder";
  if (dataset.alpha_mask) table.allow_one_of("alpha_mask", "masks");
  if (dataset.holdout > 1 && dataset.holdout != std::floor(dataset.holdout)) {
    table.reject("holdout", table.path("holdout"), " is ", dataset.holdout,
                 ", but should be a whole number, or a share below 1.");
  }
  return dataset;
}

}  // namespace gesso
