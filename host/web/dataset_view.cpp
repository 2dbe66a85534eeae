#include "data/buckets.h"
#include "data/caption_edits.h"
#include "data/preview.h"
#include "data/review.h"
#include "data/variants.h"
#include "trainables/trainables.h"
#include "util/text.h"
#include "web/form.h"
#include "web/server.h"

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

Json caption_of(const Image& image, const std::vector<Problem>& problems) {
  return {{"caption", join(whole_captions(image), "\n")},
          {"has_caption", image.has_caption},
          {"stored", image.has_caption ? Json(image.caption) : Json()},
          {"problems", problems_json(problems)}};
}

/// Its id is a text, since JavaScript's numbers may be too coarse.
Json last_change(const std::vector<Dataset>& datasets) {
  const auto last = last_caption_change(datasets);
  return last ? Json{{"id", std::to_string(last->id)}, {"what", last->what}} : Json();
}

void confine_history(const Roots& roots, const std::vector<Dataset>& datasets) {
  for (const Dataset& dataset : datasets) roots.confined(dataset.path / history_folder);
}

/// The settings choose the extension, and what the page writes must never pass for a config or a program.
void require_caption_file(const Roots& roots, const fs::path& file) {
  const char* extensions = ".txt .caption .captions .cap .text .tags .tag .prompt .wd14 .csv .tsv .jsonl .ndjson";
  roots.confined(file);
  if (std::ranges::count(split(extensions, " "), ascii_lowercase(file.extension())) == 0) {
    throw Refusal(403, concat("The page does not write ", file.string(), ", but only files with ", extensions,
                              ". Use an editor, or `gesso caption`."));
  }
}

std::string text_in(const Json& request, const char* name) {
  if (!request.contains(name) || !request[name].is_string()) fail("The request should have a text \"", name, "\".");
  return request[name];
}

/// Returns the images whose captions have changed. Their "problems" are only those of captions.
Json edit(const Config& config, const OpenedModel& opened, const Json& request, const FileCheck& check) {
  const auto dataset = std::ranges::find(config.data, text_in(request, "dataset"), &Dataset::key);
  if (dataset == config.data.end()) fail("The settings have no ", request["dataset"], ". Reload the page.");
  CaptionEdit asked{.image = text_in(request, "path"), .text = text_in(request, "text")};
  if (!request.value("was", Json()).is_null()) asked.was = text_in(request, "was");

  const CaptionCheck captions(opened);
  Json images = Json::array();
  for (const auto& [path, text] : edit_caption(*dataset, config.data, asked, check)) {
    const Image image{.dataset = std::make_shared<Dataset>(*dataset), .caption = text};
    images.emplace_back(caption_of(image, captions.problems(image)))["path"] = path;
  }
  return images;
}

/// Another window may have made a later change.
std::string undo(const std::vector<Dataset>& datasets, const std::string& id, const FileCheck& check) {
  const CaptionHistory history(datasets, check);
  if (const auto last = last_caption_change(datasets); last && std::to_string(last->id) != id)
    throw Refusal(409, concat("Nothing was undone, since the last change is now ", last->what, "."));
  return history.undo();
}

}  // namespace

Json Form::dataset(const Checked& checked) const {
  std::unique_lock lock(using_catalog_);
  const Config config = load_config(Document(checked.folder / "gesso.toml", checked.toml), catalog_, Need::model);
  const OpenedModel opened = open_model(config);
  lock.unlock();
  confine_history(roots_, config.data);
  const Review review = review_datasets(config, opened);

  Json images = Json::array();
  for (const auto& [image, problems] : review.images) {
    Json& own = images.emplace_back(framed({image.path, image.digest, image.original, image.bucket}));
    own.update(caption_of(image, problems));
    own.update({{"dataset", image.dataset->key},
                {"repeats", image.repeats},
                {"moves", image.dataset->random_crop},
                {"partners", partners_of(image)}});
  }
  Json excluded = Json::array();
  for (const auto& [path, reason] : review.excluded) excluded.push_back({{"path", path.string()}, {"reason", reason}});
  return {
      {"pictures", images}, {"excluded", excluded}, {"warning", review.warning}, {"undo", last_change(config.data)}};
}

Json Form::change_captions(const std::string& action, const Json& request) const {
  if (!request.contains("settings")) fail("The request should have the \"settings\".");
  const Checked checked = check(request["settings"]);
  std::unique_lock lock(using_catalog_);
  const Config config = load_config(Document(checked.folder / "gesso.toml", checked.toml), catalog_,
                                    action == "edit" ? Need::model : Need::settings);
  if (config.data.empty()) fail("The settings have no dataset. Choose the images first.");
  confine_history(roots_, config.data);
  const FileCheck confine = std::bind_front(require_caption_file, std::cref(roots_));
  Json result;
  try {
    if (action == "edit") {
      const OpenedModel opened = open_model(config);
      lock.unlock();
      result["pictures"] = edit(config, opened, request, confine);
    } else {
      lock.unlock();
      result["message"] = action == "undo" ? undo(config.data, text_in(request, "id"), confine)
                                           : replace_in_captions(config.data, text_in(request, "old"),
                                                                 text_in(request, "new"), confine);
    }
  } catch (const OutdatedCaption& error) {
    throw Refusal(409, error.what());
  }
  result["undo"] = last_change(config.data);
  return result;
}

std::string thumbnail(const fs::path& file) { return preview_png(file, 320); }

}  // namespace gesso::web
