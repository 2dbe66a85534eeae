#include "data/caption_edits.h"

#include <boost/algorithm/string/replace.hpp>

#include <set>

#include "data/caption_set.h"
#include "data/caption_table.h"
#include "util/json.h"
#include "util/text.h"

namespace gesso {
namespace {

std::string as_typed(const std::string& text, const std::string& name) {
  if (text.find('\0') != std::string::npos) fail(name, " has a zero character. Remove it.");
  if (text.size() > longest_caption) fail(name, " is longer than ", longest_caption >> 10, " KiB. Shorten it.");
  return decode_text(text, name, {.advice = "Type it in UTF-8."});
}

std::string in_quotes(const std::string& text) {
  constexpr size_t longest = 60;
  return to_text(text.size() > longest ? text.substr(0, longest) + "..." : text);
}

/// Gathers new texts for places, so that a file which several images, links or datasets share is changed once.
class Rewrite {
 public:
  void set(const Dataset& dataset, const CaptionPlace& place, std::string_view text) {
    if (tidy_caption(text).size() > longest_caption)
      fail("A caption in ", place.file.string(), " would be longer than ", longest_caption >> 10, " KiB. Shorten it.");
    File& file = files_.try_emplace(fs::weakly_canonical(place.file), File{&dataset, place.file}).first->second;
    file.by_line[place.line] = {place.text, std::string(trim(text))};
  }

  std::map<fs::path, std::vector<FileChange>> changes() const {
    std::map<fs::path, std::vector<FileChange>> all;
    for (const auto& [target, file] : files_) {
      const bool is_table = !file.by_line.contains(0);
      const TextRules rules = text_rules(*file.dataset, is_table);
      const std::string bytes = contents_of(file.path).value_or("");
      const std::string text = decode_text(bytes, file.path, rules);
      const std::vector<Splice> splices = is_table ? in_table(file, text) : in_own_file(file, text);
      if (splices.size() != file.by_line.size())
        throw OutdatedCaption(file.path.string() + " has just been changed by something else. Try again.");
      all[file.dataset->path].push_back({file.path, bytes, splice_text(bytes, file.path, rules, splices)});
    }
    return all;
  }

 private:
  struct Texts {
    std::string before, after;
  };
  struct File {
    const Dataset* dataset;
    fs::path path;
    std::map<int64_t, Texts> by_line;
  };

  // These leave out a place whose text is no longer the same.
  static std::vector<Splice> in_own_file(const File& file, const std::string& text) {
    const Texts& texts = file.by_line.at(0);
    if (text != texts.before) return {};
    const std::string_view old = trim(text);
    const size_t start = old.empty() ? 0 : old.data() - text.data();
    return {{.start = start, .end = start + old.size(), .text = texts.after}};
  }

  static std::vector<Splice> in_table(const File& file, const std::string& text) {
    const std::string& column = file.dataset->caption_files.column;
    const bool is_json = is_json_table(file.path);
    const CaptionTable table = (is_json ? parse_jsonl_captions : parse_csv_captions)(text, file.path, column);
    std::vector<Splice> splices;
    for (const CaptionTable::Row& row : table.rows) {
      const auto wanted = file.by_line.find(row.line);
      if (wanted == file.by_line.end() || wanted->second.before != row.caption) continue;
      const std::string& caption = wanted->second.after;
      splices.push_back(is_json ? jsonl_splice(text, row, column, caption)
                                : csv_splice(text, row, table.separator, caption));
    }
    return splices;
  }

  std::map<fs::path, File> files_;
};

std::map<fs::path, std::vector<FileChange>> changes_for(const CaptionSet& set, const fs::path& image,
                                                        const FoundCaption& caption, const std::string& text) {
  if (caption.places.empty()) return {{set.dataset().path, {{.file = set.new_file(image), .after = text + "\n"}}}};
  Rewrite rewrite;
  for (const CaptionPlace& place : caption.places) {
    if (tidy_caption(place.text) != caption.text) {
      fail("The caption of ", image.string(), " is put together from ", caption.places.size(),
           " files or rows, such as in ", place.file.string(), ". Edit it there, or keep all its lines in one place.");
    }
    rewrite.set(set.dataset(), place, text);
  }
  return rewrite.changes();
}

}  // namespace

std::map<std::string, std::string> edit_caption(const Dataset& dataset, const std::vector<Dataset>& all,
                                                const CaptionEdit& edit, const FileCheck& check) {
  const std::string text = tidy_caption(as_typed(edit.text, "The caption"));
  const CaptionHistory history(all, check);
  history.recover();
  const CaptionSet set(dataset, all);
  const auto found = set.captions().find(edit.image);
  if (found == set.captions().end()) {
    fail(edit.image.string(), " is not an image of ", dataset.path.string(),
         ". Reload the page; if its name is not UTF-8, rename it.");
  }
  const FoundCaption& caption = found->second;
  if (!caption.fault.empty()) fail(caption.fault);
  std::map<std::string, std::string> changed{{edit.image, text}};
  if (caption.text == text) return changed;
  if (caption.text != edit.was)
    throw OutdatedCaption(concat("The caption of ", edit.image.string(), " has been changed since it was shown."));

  history.apply(concat("the edit of ", edit.image.filename().string(), "'s caption"),
                changes_for(set, edit.image, caption, text));
  for (const CaptionSet now(dataset, all); const auto& [image, own] : now.captions()) {
    const auto old = set.captions().find(image);
    if (own.text && old != set.captions().end() && own.text != old->second.text) changed[image] = *own.text;
  }
  return changed;
}

std::string replace_in_captions(const std::vector<Dataset>& datasets, const std::string& old_text,
                                const std::string& new_text, const FileCheck& check) {
  const std::string from = as_typed(old_text, "The text to replace");
  const std::string to = as_typed(new_text, "The new text");
  if (from.empty()) fail("The text to replace is empty. Give some of a caption's text.");
  const CaptionHistory history(datasets, check);
  history.recover();

  Rewrite rewrite;
  std::set<std::string> images;
  std::set<std::string> faults;
  for (const Dataset& dataset : datasets) {
    const CaptionSet set(dataset, datasets);
    set.warn_of_unread();
    for (const auto& [image, caption] : set.captions()) {
      if (!caption.fault.empty()) faults.insert(caption.fault);
      for (const CaptionPlace& place : caption.places) {
        const std::string old(trim(place.text));
        if (const std::string text = boost::replace_all_copy(old, from, to); text != old) {
          rewrite.set(dataset, place, text);
          images.insert(image);
        }
      }
    }
  }
  if (!faults.empty()) {
    fail("Nothing was replaced, since ", counted(std::ssize(faults), "caption"), " cannot be read:\n  ",
         join_some({faults.begin(), faults.end()}, 10, "\n  "));
  }
  if (images.empty())
    return from == to ? "The two texts are the same." : concat("No caption has ", in_quotes(from), ".");
  const std::string what = concat(in_quotes(from), " with ", in_quotes(to));
  history.apply("replacing " + what, rewrite.changes());
  return concat("Replaced ", what, " in ", counted(std::ssize(images), "caption"), ".");
}

}  // namespace gesso
