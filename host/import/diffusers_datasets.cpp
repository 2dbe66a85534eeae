// The instance images, the class images and the captioned folders of diffusers' scripts.

#include "hub/repository.h"
#include "import/diffusers.h"

namespace gesso::import {
namespace {

std::string add_folder(Import& out, const Keys& args, const Setting& folder) {
  const std::string data = out.add_dataset();
  out.copy_path(data + "path", folder);
  out.set(data + "numbered_folders", false, folder);
  out.set(data + "captions.extension", "none", folder);
  out.set(data + "crop", args["center_crop"].flag() ? "center" : "random", args["center_crop"]);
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
    keeps_aspect.flag() ? keeps_aspect.not_needed("Gesso always sorts images into buckets")
                        : keeps_aspect.unsupported("Gesso keeps each image's aspect, where the script crops squares");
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
  const std::string data = add_folder(out, args, folder);
  out.set(data + "subfolders", false, folder);
  out.set(data + "regularize", true, prior);
  give_one_caption(out, data, args["class_prompt"]);
  out.copy("objective.prior_weight", args["prior_loss_weight"]);
  args["num_class_images"].unsupported("Gesso uses all the images in class_data_dir, and draws none itself");
}

}  // namespace

void import_diffusers_datasets(Import& out, const Keys& args) {
  const Setting folder = args["dataset_name instance_data_dir train_data_dir"];
  const bool plain = folder.key().name == "instance_data_dir";
  if (!folder.has_value())
    fail("It names no images. Add --instance_data_dir, --train_data_dir or --dataset_name, as its script wants.");
  if (folder.key().name == "dataset_name") choose_split(out, folder);
  const std::string data = add_folder(out, args, folder);
  out.set(data + "subfolders", !plain, folder);
  out.copy(data + "repeats", args["repeats"]);
  out.copy_if_on(data + "flip", args["random_flip"]);
  out.copy_if_on(data + "captions.dropout", args["proportion_empty_prompts caption_dropout"]);
  if (const Setting column = args["caption_column"]; column.has_value() && !plain) {
    out.copy(data + "captions.column", column);
    out.copy(data + "captions.fallback", args["instance_prompt"]);
  } else {
    give_one_caption(out, data, args["instance_prompt"]);
  }
  if (plain) args.dismiss("*_column", "the script reads it only with dataset_name");
  import_class_images(out, args);
}

}  // namespace gesso::import
