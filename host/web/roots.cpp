#include "web/roots.h"

#include <set>

#include "data/listing.h"
#include "files/atomic_write.h"
#include "files/mapped_file.h"
#include "util/text.h"
#include "web/server.h"

namespace gesso::web {
namespace {

constexpr size_t most_listed = 2000;

bool has_extension(const fs::path& file, std::string_view extensions) {
  return std::ranges::count(split(extensions, " "), ascii_lowercase(file.extension())) > 0;
}

}  // namespace

Roots::Roots(const std::vector<std::string>& folders) {
  for (const std::string& folder : folders.empty() ? std::vector<std::string>{"."} : folders) {
    folders_.push_back(resolve(fs::current_path(), folder));
    if (!fs::is_directory(folders_.back())) fail("--root ", folder, " is not a folder. Make it, or name another.");
  }
}

bool Roots::hold(const fs::path& path) const {
  // A link to nothing would be followed once something is written through it.
  for (fs::path part = path; part.has_relative_path(); part = part.parent_path()) {
    if (fs::is_symlink(part) && !fs::exists(part)) return false;
  }
  return std::ranges::any_of(folders_, [&](const fs::path& root) { return is_within(path, root); });
}

fs::path Roots::confined(const std::string& path) const {
  fs::path result = resolve(first(), path);
  if (path.find('\0') != std::string::npos || !hold(result)) {
    throw Refusal(403, concat(path, " is outside the folders that the server may use (",
                              join({folders_.begin(), folders_.end()}), "). Start it with one more --root."));
  }
  return result;
}

void Roots::confine_files(const fs::path& dataset) const {
  if (!dataset.is_absolute() || !fs::is_directory(dataset)) return;
  std::vector<ExcludedFile> unread;
  std::set<fs::path> folders;
  for (const ListedFile& listed : list_files(dataset, {}, unread)) {
    const fs::path file = dataset / listed.name;
    if (folders.insert(file.parent_path()).second) confined(file.parent_path());
    if (fs::is_symlink(file) && fs::exists(file)) confined(file);
  }
}

Json Roots::list(const std::string& folder) const {
  std::set<std::string> folders;
  std::set<std::string> files;
  if (folder.empty())
    return {{"path", ""}, {"folders", std::vector<std::string>(folders_.begin(), folders_.end())}, {"files", files}};
  fs::path path = confined(folder);
  while (!fs::is_directory(path)) path = path.parent_path();
  for (const fs::directory_entry& entry : fs::directory_iterator(path)) {
    std::error_code unreadable;
    if (entry.path().filename().string().starts_with('.') || folders.size() + files.size() >= most_listed) continue;
    if (entry.is_directory(unreadable)) {
      folders.insert(entry.path());
    } else if (has_extension(entry, ".safetensors .sft .gguf .toml .json .jsonl .csv .tsv .sh .bat .ps1")) {
      files.insert(entry.path());
    }
  }
  return {{"path", path.string()},
          {"parent", hold(path.parent_path()) ? path.parent_path().string() : ""},
          {"folders", folders},
          {"files", files}};
}

// An upload must never pass for a config or a run, since those name other paths.
fs::path Roots::upload(const std::string& dataset, const std::string& name, std::string_view bytes) const {
  const fs::path folder = confined("uploads/" + dataset);
  const fs::path file = confined(folder / name);
  if (folder.parent_path() != first() / "uploads" || !is_within(file.parent_path(), folder))
    throw Refusal(403, name + " is not a plain name.");
  const bool is_table =
      has_extension(file, ".jsonl .csv .tsv") && (file.stem() == "metadata" || file.stem() == "captions");
  if (!is_table && !has_extension(file,
                                  ".jpg .jpeg .jfif .png .webp .tif .tiff .avif .heic .heif .jxl .gif .bmp .tga .ppm "
                                  ".pgm .pnm .jp2 .txt .caption"))
    throw Refusal(415, name + " is neither an image nor a caption.");
  if (fs::exists(file) && MappedFile(file).bytes() != bytes)
    throw Refusal(409, file.string() + " already exists, with other contents. Rename the new one.");
  write_file(file, bytes);
  return folder;
}

fs::path unused_file(const fs::path& stem, const std::string& ending) {
  fs::path file = stem.string() + ending;
  for (int number = 2; fs::exists(fs::symlink_status(file)); ++number)
    file = concat(stem.string(), "-", number, ending);
  return file;
}

}  // namespace gesso::web
