#include "data/caption_sources.h"

#include <gesso/error.h>
#include <utf8proc.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <unordered_map>

#include "data/caption_table.h"
#include "util/text.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

constexpr int64_t largest_table = 256;  // MiB

bool is_caption(const Dataset& dataset, const ListedFile& file) {
  const std::string extension = file.extension();
  const std::string& chosen = dataset.caption_files.extension;
  return chosen.empty() ? extension == ".txt" || extension == ".caption" : extension == chosen;
}

std::string folded(const std::string& name) {
  utf8proc_uint8_t* result = nullptr;
  const auto options =
      static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_COMPAT | UTF8PROC_CASEFOLD);  // NOLINT: flags
  const auto length = utf8proc_map(reinterpret_cast<const uint8_t*>(name.data()), std::ssize(name), &result, options);
  const std::unique_ptr<utf8proc_uint8_t, decltype(&std::free)> owner(result, &std::free);
  return length < 0 ? name : std::string(trim({reinterpret_cast<const char*>(result), static_cast<size_t>(length)}));
}

struct Source {
  std::string key;  ///< an image's name, or its stem
  std::string file;
  int64_t line = 0;
  std::optional<std::string> row;
  bool used = false;

  std::string origin() const { return row ? concat(file, ":", line) : file; }
};

class Finder {
 public:
  Finder(const Dataset& dataset, const std::vector<ListedFile>& images)
      : dataset_(dataset), images_(images), rules_(text_rules(dataset, /*of_table=*/false)) {}

  FoundCaptions find(const std::vector<ListedFile>& files) && {
    for (const ListedFile& file : files) {
      if (is_caption(dataset_, file)) sources_.push_back({.key = file.stem(), .file = dataset_.path / file.name});
      if (dataset_.caption_files.table.empty() && is_table(dataset_, file)) add_table(dataset_.path / file.name);
    }
    if (dataset_.caption_files.table.starts_with('/')) add_table(dataset_.caption_files.table);

    std::vector<std::vector<Source*>> matches(images_.size());
    match(matches, std::identity());
    match(matches, folded);
    for (const std::vector<Source*>& own : matches) {
      try {
        result_.by_image.push_back(choose(own));
      } catch (const Error& error) {
        result_.by_image.push_back({.fault = error.what()});
      }
      note_progress();
    }
    for (const Source& source : sources_) {
      if (source.used) continue;
      if (!source.row) add_unread(source.file);
      result_.unused.push_back(
          {source.origin(), source.row ? "a row that no image uses: " + source.key : "a caption that no image uses"});
    }
    if (std::ranges::none_of(sources_, &Source::used)) {
      for (const fs::path& table : tables_) add_unread(table);
    }
    return std::move(result_);
  }

 private:
  void add_unread(const fs::path& file) { result_.unread.push_back({.name = file.lexically_relative(dataset_.path)}); }

  void add_table(const fs::path& file) {
    const TextRules rules = text_rules(dataset_, /*of_table=*/true);
    const auto parse = is_json_table(file) ? parse_jsonl_captions : parse_csv_captions;
    try {
      CaptionTable table = parse(read_text(file, rules), file, dataset_.caption_files.column);
      std::ranges::move(table.problems, std::back_inserter(result_.problems));
      tables_.push_back(file);
      const fs::path inside = file.parent_path().lexically_relative(dataset_.path);
      for (CaptionTable::Row& row : table.rows) {
        sources_.push_back({.key = name_within(*inside.begin() == ".." ? "." : inside, row.file),
                            .file = file,
                            .line = row.line,
                            .row = std::move(row.caption)});
      }
    } catch (const Error& error) {
      result_.problems.emplace_back(error.what());
    }
  }

  /// A path from another machine, or from above the dataset, loses folders from its front until it is found.
  std::string name_within(const fs::path& table_folder, std::string written) const {
    const auto name = [&](const std::string& path) { return (table_folder / path).lexically_normal().string(); };
    const auto exists = [&](const std::string& path) {
      std::error_code invalid;
      return !path.starts_with('/') && fs::exists(dataset_.path / name(path), invalid);
    };
    if (written.find_first_of("/\\") == std::string::npos || exists(written)) return name(written);
    std::ranges::replace(written, '\\', '/');
    const bool foreign = written.starts_with('/') || written.find(':') == 1 ||
                         written.starts_with(dataset_.path.filename().string() + "/");
    for (std::string rest = written; foreign && rest.find('/') != std::string::npos;) {
      rest.erase(0, rest.find('/') + 1);
      if (exists(rest)) return name(rest);
    }
    return name(written);
  }

  /// Gives the images that have no source yet those that nothing has taken.
  void match(std::vector<std::vector<Source*>>& matches, const std::function<std::string(const std::string&)>& form) {
    std::unordered_map<std::string, std::vector<Source*>> by_key;
    for (Source& source : sources_) {
      if (!source.used) by_key[form(source.key)].push_back(&source);
    }
    for (size_t i = 0; i < images_.size() && !by_key.empty(); ++i) {
      if (!matches[i].empty()) continue;
      const auto take = [&](const std::string& key, bool only_rows) {
        const auto found = by_key.find(form(key));
        if (found == by_key.end()) return;
        for (Source* source : found->second) {
          if (source->row || !only_rows) matches[i].emplace_back(source)->used = true;
        }
      };
      take(images_[i].stem(), false);
      if (images_[i].stem() != images_[i].name) take(images_[i].name, true);
    }
  }

  /// A .txt file wins over a .caption, and a table that the config names over both.
  FoundCaption choose(std::vector<Source*> own) const {
    const auto keep_only = [&](const auto& preferred) {
      if (std::ranges::none_of(own, preferred)) return;
      std::erase_if(own, [&](Source* source) { return !(source->used = preferred(source)); });
    };
    const auto is_row = [](const Source* source) { return source->row.has_value(); };
    if (own.size() > 1 && !dataset_.caption_files.table.empty()) keep_only(is_row);
    const auto is_txt = [](const Source* source) {
      return !source->row && ascii_lowercase(source->file).ends_with(".txt");
    };
    if (own.size() > 1 && std::ranges::any_of(own, is_txt))
      keep_only([&](const Source* source) { return is_row(source) || is_txt(source); });

    FoundCaption found;
    std::vector<std::string> texts;
    for (const Source* source : own) {
      found.places.push_back({.file = source->file,
                              .line = source->line,
                              .text = source->row ? *source->row : read_text(source->file, rules_)});
      std::string text = tidy_caption(found.places.back().text);
      if (text.size() > longest_caption)
        fail(source->origin(), ": the caption is longer than ", longest_caption >> 10, " KiB. Shorten it.");
      if (std::ranges::count(texts, text) > 0) continue;
      if (!texts.empty() && dataset_.captions.lines != CaptionRules::alternatives) {
        fail(source->origin(), " and ", own[0]->origin(), " give one image different captions. Remove one, set ",
             dataset_.key, ".captions.table to a table or to \"none\", or set captions.lines = \"alternatives\".");
      }
      texts.push_back(std::move(text));
    }
    std::erase(texts, "");
    if (!own.empty()) found.text = join(texts, "\n");
    return found;
  }

  const Dataset& dataset_;
  const std::vector<ListedFile>& images_;
  TextRules rules_;
  std::vector<Source> sources_;
  std::vector<fs::path> tables_;
  FoundCaptions result_;
};

}  // namespace

bool is_table(const Dataset& dataset, const ListedFile& file) {
  const std::string extension = file.extension();
  const std::string& chosen = dataset.caption_files.table;
  if (!chosen.empty()) return chosen.ends_with(file.name) && dataset.path / file.name == chosen;
  if (extension != ".jsonl" && extension != ".csv" && extension != ".tsv") return false;
  const std::string stem = ascii_lowercase(fs::path(file.name).stem());
  return stem == "metadata" || stem == "captions";
}

bool holds_captions(const Dataset& dataset, const ListedFile& file) {
  return is_caption(dataset, file) || is_table(dataset, file);
}

TextRules text_rules(const Dataset& dataset, bool of_table) {
  return {.most_mebibytes = of_table ? largest_table : 1,
          .encoding = dataset.caption_files.encoding,
          .advice = concat("Save it as UTF-8, or set ", dataset.key, ".captions.encoding, as to \"cp1252\".")};
}

std::string tidy_caption(std::string_view text) { return join(split(text, "\r\n"), "\n"); }

FoundCaptions find_captions(const Dataset& dataset, const std::vector<ListedFile>& images,
                            const std::vector<ListedFile>& files) {
  return Finder(dataset, images).find(files);
}

}  // namespace gesso
