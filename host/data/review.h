#pragma once

#include <array>

#include "data/manifest.h"
#include "util/json.h"

/// What a user may want to mend in the datasets before a run.
namespace gesso {

class OpenedModel;
class TextEncoder;
struct Config;

struct Problem {
  enum Kind : uint8_t { no_caption, cut_caption, too_small, duplicate, near_duplicate };
  /// By kind, for programs and for people.
  static constexpr std::array names{"no_caption", "cut_caption", "too_small", "duplicate", "near_duplicate"};
  static constexpr std::array titles{"No caption", "Cut caption", "Too small", "Duplicate", "Near-duplicate"};

  Kind kind;
  std::string detail;
  fs::path original;  ///< of a duplicate, of either kind
};

/// Each has its "kind", and may have a "detail" and an "original".
Json problems_json(const std::vector<Problem>& problems);

class CaptionCheck {
 public:
  /// The model must outlive it.
  explicit CaptionCheck(const OpenedModel& opened);

  std::vector<Problem> problems(const Image& image) const;
  /// If a tokenizer cannot be read, so that cut captions may be missed.
  const std::string& warning() const { return warning_; }

 private:
  std::vector<const TextEncoder*> encoders_;
  std::string warning_;
};

struct Review {
  struct Entry {
    Image image;  ///< with its largest bucket
    std::vector<Problem> problems;
  };

  std::vector<Entry> images;  ///< each file once
  std::vector<ExcludedFile> excluded;
  std::string warning;
};

/// With settings under which a scan passes over a damaged file, and takes a missing caption as empty.
Dataset without_stops(Dataset dataset);

/// A damaged file or a missing caption, which would stop a run, does not stop this.
Review review_datasets(const Config& config, const OpenedModel& opened);

}  // namespace gesso
