#include "data/caption_fill.h"

#include <gesso/log.h>

#include "data/caption_history.h"
#include "data/caption_set.h"
#include "data/image_codec.h"
#include "data/preview.h"
#include "util/progress.h"
#include "util/signals.h"

namespace gesso {
namespace {

/// Vision models scale an image to about this, or spend tokens on what is larger.
constexpr int64_t longest_sent_side = 1024;

class Filler {
 public:
  Filler(const std::vector<Dataset>& datasets, VisionServer& server, FillCounts& counts)
      : datasets_(datasets), server_(server), counts_(counts) {}

  void fill() {
    CaptionHistory(datasets_).recover();
    std::vector<std::pair<CaptionSet*, fs::path>> wanted;
    std::unordered_set<std::string> seen;
    for (const Dataset& dataset : datasets_) {
      CaptionSet& set = sets_.emplace_back(dataset, datasets_);
      set.warn_of_unread();
      for (const auto& [image, caption] : set.captions()) {
        if (!seen.insert(image).second) continue;
        is_missing(caption) ? void(wanted.emplace_back(&set, image)) : void(++counts_.kept);
        counts_.empty += caption.text == "" ? 1 : 0;
      }
    }
    if (seen.empty()) fail(datasets_[0].path.string(), " has no image. Name the folder of images.");
    if (wanted.empty()) return;

    image_codec();  // if it is missing, that is not each image's fault
    Progress progress("Captioning", 0, std::ssize(wanted));
    for (const auto& [set, image] : wanted) {
      stop_if_requested();
      fill_one(*set, image);
      progress.advance();
    }
  }

 private:
  void give_up(const fs::path& image, const Error& error) {
    log::warn(concat(image.string(), " gets no caption: ", error.what()));
    counts_.failed.push_back(image);
  }

  /// Whether it still has none, nor has gone.
  bool is_wanted(CaptionSet& set, const fs::path& image) const {
    if (set.is_outdated(image)) set = CaptionSet(Dataset(set.dataset()), datasets_);
    const auto found = set.captions().find(image);
    return found != set.captions().end() && is_missing(found->second) && fs::exists(image);
  }

  void fill_one(CaptionSet& set, const fs::path& image) {
    const auto now = set.captions().find(image);
    if (now == set.captions().end() || !is_missing(now->second)) return void(++counts_.kept);
    fs::path file;
    std::string png;
    try {
      file = set.new_file(image);
      if (fs::exists(fs::symlink_status(file))) return void(++counts_.kept);
      png = preview_png(image, longest_sent_side);
    } catch (const Error& error) {
      return give_up(image, error);
    }
    for (const fs::path& path : {file, set.dataset().path / history_folder}) writable_target(path);

    std::string caption;
    try {
      caption = server_.describe(png);
      if (caption.size() > longest_caption)
        throw NoAnswer("the answer is too long. Ask for a shorter one with --prompt.");
    } catch (const NoAnswer& error) {
      return give_up(image, error);
    }
    // The lock is not held while the server works, so that captions can be edited meanwhile.
    const CaptionHistory history(datasets_);
    if (!is_wanted(set, image) || fs::exists(fs::symlink_status(file))) return void(++counts_.kept);
    change_ = history.add("captioning by " + server_.model(), set.dataset().path,
                          {.file = file, .after = caption + "\n"}, change_);
    set.expect(file);
    ++counts_.written;
  }

  const std::vector<Dataset>& datasets_;
  VisionServer& server_;
  FillCounts& counts_;
  std::list<CaptionSet> sets_;
  int64_t change_ = 0;
};

}  // namespace

void fill_captions(const std::vector<Dataset>& datasets, VisionServer& server, FillCounts& counts) {
  Filler(datasets, server, counts).fill();
}

}  // namespace gesso
