// The instance images, the class images and the captioned folders of diffusers' scripts.

#include "hub/repository.h"
#include "import/diffusers.h"
#include "import/image_lists.h"
#include "import/reading.h"
#include "import/tasks.h"

namespace gesso::import {
namespace {

constexpr size_t most_concepts = 100;

std::string add_folder(Import& out, const Keys& args, const Setting& folder) {
  const std::string data = out.add_dataset();
  out.copy_path(data + "path", folder);
  out.set(data + "numbered_folders", false, folder);
  out.set(data + "captions.extension", "none", folder);
  const Setting random = args["random_crop"];
  const Setting crop = random.flag() ? random : args["center_crop"];
  out.set(data + "crop", crop.flag() && !random.flag() ? "center" : "random", crop);
  const Setting buckets = args["aspect_ratio_buckets"];
  const Setting keeps_aspect = args["use_aspect_ratio_buckets"];
  if (buckets.has_value()) {
    // Each is "height,width", with semicolons between.
    SourceKey first{.name = buckets.key().name, .value = buckets.text().substr(0, buckets.text().find(';'))};
    out.set(data + "resolution", side_of_area(Setting(first)), buckets);
    buckets.unsupported("Gesso chooses the buckets, with the area of the first of these");
    args.dismiss("resolution use_aspect_ratio_buckets", "aspect_ratio_buckets takes its place");
  } else {
    out.copy(data + "resolution", args["resolution"]);
    out.copy(data + "buckets", keeps_aspect);
  }
  return data;
}

void give_one_caption(Import& out, const std::string& data, const Setting& prompt) {
  if (!prompt.has_value()) fail("It has no --", prompt.key().name, ", which is the caption of its images. Add it.");
  out.set(data + "captions.table", "none", prompt);
  out.copy(data + "captions.fallback", prompt);
}

/// The `datasets` library takes a folder as well as a hub id, and of a folder with splits, only "train".
void choose_split(const Import& out, const Setting& name) {
  if (out.find(name.text() + "/train")) {
    name.key().value = name.text() + "/train";
  } else if (!out.find(name.text()) && is_hub_id(name.text())) {
    name.unsupported("Gesso reads no dataset from the hub; save its images in a folder, with a metadata.jsonl");
  }
}

void import_class_images(Import& out, const Keys& args) {
  const Setting prior = args["with_prior_preservation"];
  if (!prior.flag())
    return args.dismiss("class_* num_class_images prior_loss_weight", "with_prior_preservation is off");
  const Setting folder = args["class_data_dir"];
  if (!folder.has_value()) fail("--with_prior_preservation needs --class_data_dir. Add that, or leave it out.");
  if (const Setting real = args["real_prior"]; real.flag()) {
    folder.key().value = folder.text() + "/images";
    real.unsupported("these images get class_prompt, where the script reads their captions from caption.txt");
  }
  const std::string data = add_folder(out, args, folder);
  out.set(data + "subfolders", false, folder);
  out.set(data + "regularize", true, prior);
  out.copy_if_on(data + "flip", args["hflip"]);
  give_one_caption(out, data, args["class_prompt"]);
  out.copy("objective.prior_weight", args["prior_loss_weight"]);
  args["num_class_images"].unsupported("Gesso uses all the images in class_data_dir, and draws none itself");
}

/// Of a JSONL table whose `column` names files as Gesso matches them. False if it does not.
bool import_paired(Import& out, const std::string& data, const fs::path& table, const Setting& column) {
  PairedFolders pairs;
  for_each_row(table, [&](const Json& row, const std::string& /*where*/) {
    const auto file = [&](const std::string& one, const std::string& other) {
      const Json name = row.is_object() ? row.value(one, row.value(other, Json())) : Json();
      return fs::path(name.is_string() ? portable_path(name) : "");
    };
    pairs.add(file("file_name", "image"), {file(column.text(), column.text() + "_file_name")});
  });
  // A table's relative path may start with its dataset's name, but with no more.
  if (!pairs.match() || (pairs.images().is_relative() && pairs.images().has_parent_path())) return false;
  const auto in_place = [&](const fs::path& folder) {
    return (out.find(table.parent_path() / folder) ? table.parent_path() / folder : folder).string();
  };
  out.set(data + "path", out.path_for(data + "path", in_place(pairs.images())), column);
  out.set(data + "inputs", Json::array({out.path_for(data + "inputs", in_place(pairs.inputs()[0]))}), column);
  out.set(data + "captions.table", out.path_for(data + "captions.table", table), column);
  out.set(data + "subfolders", false, column);
  return true;
}

void import_partners(Import& out, const std::string& data, const Keys& args, const Setting& folder) {
  if (out.model().contains("pairs")) {
    folder.unsupported(concat(matched_by_name, ": the winners under path, the losers under rejected, and no ties"));
    out.require(data + "rejected", "REJECTED");
  }
  const Setting column = args["cond_image_column conditioning_image_column original_image_column"];
  if (!column.has_value() || !out.model().contains("inputs")) return;
  out.amend_model("inputs", "required");
  out.copy_if_on(data + "input_dropout", args["conditioning_dropout_prob"]);
  for (const char* name : {"", "/metadata.jsonl", "/train.jsonl"}) {
    const auto table = out.find(folder.text() + name);
    if (table && fs::is_regular_file(*table) && import_paired(out, data, *table, column)) return;
  }
  column.unsupported(matched_by_name);
  args.dismiss("image_column edited_image_column", "the images under data.path are the targets");
}

void import_captions(Import& out, const std::string& data, const Keys& args, const Setting& folder) {
  const Setting column = args["caption_column edit_prompt_column"];
  if (out.model().contains("templates")) {
    const Setting property = args["learnable_property"];
    caption_by_templates(out, data, property.word() == "style", property);
    out.set(data + "subfolders", false, folder);
  } else if (folder.key().name == "train_shards_path_or_url") {
    folder.unsupported("Gesso reads no tar shards; unpack them into a folder, and set " + data + "path");
    out.set(data + "path", "PICTURES", folder);
    out.set(data + "captions.extension", ".txt", folder);
  } else if (column.has_value() && folder.key().name != "instance_data_dir") {
    out.copy(data + "captions.column", column);
    out.copy(data + "captions.fallback", args["instance_prompt"]);
  } else {
    give_one_caption(out, data, args["instance_prompt"]);
  }
}

void import_concept(Import& out, const Keys& args) {
  const Setting folder = args["dataset_name instance_data_dir train_data_dir jsonl_for_train train_shards_path_or_url"];
  const bool plain = folder.key().name == "instance_data_dir";
  if (!folder.has_value())
    fail("It names no images. Add --instance_data_dir, --train_data_dir or --dataset_name, as its script wants.");
  if (folder.key().name == "dataset_name") choose_split(out, folder);
  const std::string data = add_folder(out, args, folder);
  out.set(data + "subfolders", !plain, folder);
  out.copy(data + "repeats", args["repeats"]);
  out.copy(data + "weight", args["instance_loss_weight"]);
  const Setting still = args["no_hflip"];
  still.flag() ? out.set(data + "flip", false, still) : out.copy_if_on(data + "flip", args["random_flip hflip"]);
  out.copy_if_on(data + "captions.dropout", args["proportion_empty_prompts caption_dropout"]);
  import_captions(out, data, args, folder);
  plain ? args.dismiss("*_column", "the script reads it only with dataset_name")
        : import_partners(out, data, args, folder);
  import_class_images(out, args);
}

}  // namespace

void import_diffusers_datasets(Import& out, const Keys& args) {
  if (const Setting plain = args["noaug"]; out.value("adapter.name") == "custom_diffusion") {
    plain.flag()
        ? plain.not_needed("Gesso does not zoom images either")
        : plain.unsupported("the script zooms images in and out and says so in their captions, and Gesso does not");
  }
  const auto file = out.side_file(args["concepts_list"], "data");
  if (!file) return args["concepts_list"].has_value() ? void() : import_concept(out, args);
  const Json concepts = read_settings(*file);
  if (!concepts.is_array() || concepts.size() > most_concepts)
    fail(file->string(), " should hold a list of up to ", most_concepts, " concepts.");
  for (int64_t index = 0; const Json& entry : concepts)
    import_concept(out, args.with(concat("concepts_list.", index++, "."), entry));
}

}  // namespace gesso::import
