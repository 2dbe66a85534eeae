// musubi-tuner's dataset file, and the JSONL lists that it names.

#include "import/image_lists.h"
#include "import/musubi.h"
#include "import/reading.h"
#include "import/tasks.h"
#include "util/text.h"

namespace gesso::import {
namespace {

constexpr size_t most_datasets = 1000;

void refuse_other_tasks(const Import& out, const Json& entry, const std::string& where) {
  for (const auto& [task, patterns] : out.rules()["other_tasks"].items()) {
    for (const auto& key : entry.items()) {
      SourceKey value{.value = key.value()};
      if (!matches(patterns, key.key()) || !Setting(value).is_on()) continue;
      fail("It is for ", task, " (", where, key.key(), "), which Gesso does not train.");
    }
  }
}

void require_editing(const Import& out, const std::string& key) {
  if (out.model().contains("inputs")) return;
  fail("It has control images (", key, "), but ", out.model()["name"].get<std::string>(),
       " takes none. Choose a model that edits, with its script or model_version.");
}

/// control_path, or control_path_0 and so on.
std::vector<fs::path> controls_of(const Json& row) {
  std::map<std::pair<size_t, std::string>, fs::path> in_order;
  for (const auto& [key, value] : row.items()) {
    if (key.starts_with("control_path") && value.is_string()) in_order[{key.size(), key}] = portable_path(value);
  }
  std::vector<fs::path> controls;
  controls.reserve(in_order.size());
  for (const auto& entry : in_order) controls.push_back(entry.second);
  return controls;
}

fs::path common_folder(const fs::path& one, const fs::path& other) {
  fs::path common;
  const auto end = std::mismatch(one.begin(), one.end(), other.begin(), other.end()).first;
  for (auto part = one.begin(); part != end; ++part) common /= *part;
  return common;
}

/// The folder under which Gesso finds all the images of a list by their paths there.
fs::path folder_of_list(const Import& out, const fs::path& list, PairedFolders& pairs) {
  std::optional<fs::path> common;
  for_each_row(list, [&](const Json& row, const std::string& where) {
    if (row.is_object()) refuse_other_tasks(out, row, where);
    if (!row.is_object() || !row.value("image_path", Json()).is_string())
      fail(where, R"(it should be one JSON object, as in {"image_path": "cats/1.jpg", "caption": "a cat"}.)");
    const fs::path image = fs::path(portable_path(row["image_path"])).lexically_normal();
    common = common_folder(common.value_or(image.parent_path()), image.parent_path());
    pairs.add(image, controls_of(row));
    if (pairs.has_inputs()) require_editing(out, where + "control_path");
  });
  if (!common) fail(list.string(), " lists no image. Add a line for each.");
  if (common->is_absolute() ? common->has_relative_path() : is_windows_path(*common)) return *common;
  if (common->is_absolute() || (!common->empty() && *common->begin() == ".."))
    fail(list.string(), " has no one folder that holds its images. Give them full paths, and each folder its list.");
  // A table's relative path may start with its dataset's name, but with no more.
  return common->empty() ? list.parent_path() : *common->begin();
}

void import_list(Import& out, const std::string& data, const Setting& list) {
  const auto file = out.side_file(list, data + "path");
  if (!file) return;
  list.key().value = file->string();
  out.copy_path(data + "captions.table", list);
  PairedFolders pairs;
  const fs::path folder = folder_of_list(out, *file, pairs);
  if (pairs.match() && pairs.images() == folder) {
    list.key().value = pairs.inputs();
    add_inputs(out, data, list);
  } else if (pairs.has_inputs()) {
    list.unsupported(matched_by_name);
    out.require(data + "inputs", Json::array({"INPUTS"}));
  }
  list.key().value = folder.string();
  out.copy_path(data + "path", list);
  out.set(data + "captions.column", "caption", list);
  out.set(data + "captions.extension", "none", list);
  out.set(data + "numbered_folders", false, list);
}

void import_dataset(Import& out, const Keys& keys) {
  const std::string data = out.add_dataset();
  const Setting source = keys["image_directory image_jsonl_file"];
  if (source.key().name == "image_directory") {
    out.copy_path(data + "path", source);
    out.set(data + "subfolders", false, source);
    out.set(data + "captions.table", "none", source);
    out.copy(data + "captions.extension", keys["caption_extension"]);
    const Setting controls = keys["control_directory"];
    if (controls.has_value()) require_editing(out, controls.key().label());
    add_inputs(out, data, controls);
  } else {
    import_list(out, data, source);
    keys["caption_extension"].not_needed("the list has the captions");
  }
  if (out.value(data + "inputs").is_null())
    keys.dismiss_own("*no_resize_control *control_resolution", "read only with control images");
  out.set(data + "captions.missing", "exclude", source);
  out.copy(data + "repeats", keys["num_repeats"]);
  out.set(data + "resolution", side_of_area(keys["resolution"]), keys["resolution"]);
  const Setting buckets = keys["enable_bucket"];
  const Setting stay_small = keys["bucket_no_upscale"];
  out.set(data + "upscale", !buckets.flag() || !stay_small.flag(), stay_small);
  copy_buckets(out, data, buckets, keys["resolution"]);

  const Setting batch = keys["batch_size"];
  if (out.value("train.batch_size").is_null()) out.copy("train.batch_size", batch);
  out.value("train.batch_size") == batch.integer()
      ? Import::credit("train.batch_size", batch)
      : batch.unsupported("Gesso has one batch size, and takes the first dataset's");
}

}  // namespace

void import_musubi_datasets(Import& out, const Keys& args, Json file) {
  if (!file.is_object() || !file.value("datasets", Json()).is_array())
    fail("Its dataset file has no [[datasets]]. Add one for each folder.");
  const Json datasets = file["datasets"];
  if (datasets.size() > most_datasets) fail("It has more than ", most_datasets, " datasets. Join their folders.");
  const Keys general = args.with("general.", file.value("general", Json()));
  refuse_other_tasks(out, file["general"], "general.");
  file.erase("datasets");
  file.erase("general");
  out.defaults("").with("dataset_config.", file);
  for (size_t index = 0; index < datasets.size(); ++index) {
    const std::string scope = concat("datasets.", index, ".");
    const Keys keys = general.with(scope, datasets[index]);
    refuse_other_tasks(out, datasets[index], scope);
    if (!keys["image_directory image_jsonl_file"].has_value())
      fail(scope, "image_directory is missing. Set it, or image_jsonl_file.");
    keys["num_repeats"].integer() == 0 ? keys.dismiss_own("*", "this dataset has no repeats")
                                       : import_dataset(out, keys);
  }
}

}  // namespace gesso::import
