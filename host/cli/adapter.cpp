#include <iostream>

#include "adapter_tools/skeleton.h"
#include "adapter_tools/tools.h"
#include "cli/commands.h"
#include "cli/file_and_strength.h"
#include "files/changes.h"
#include "memory/device.h"
#include "util/printable.h"
#include "util/signals.h"

namespace gesso {
namespace {

std::vector<WeightedFile> inputs_of(const Arguments& arguments) {
  const bool takes_weights = arguments.action == "merge" || arguments.action == "bake";
  std::vector<WeightedFile> files;
  for (const std::string& text : arguments.adapters) {
    const auto [file, weight] =
        takes_weights ? file_and_strength(text, "The file") : std::pair(fs::path(text), std::optional<double>());
    if (std::abs(weight.value_or(1)) > std::numeric_limits<float>::max())
      fail("The file ", text, " has a weight that no tensor can hold. Use a smaller one.");
    files.push_back({file, weight.value_or(1)});
  }
  return files;
}

void require_new_file(const fs::path& out, std::vector<WeightedFile> inputs, const fs::path& model) {
  if (out.extension() != ".safetensors" || fs::is_directory(out))
    fail("--out is ", out.string(), ", but should be a file that ends in .safetensors.");
  if (!model.empty()) inputs.push_back({model});
  for (const WeightedFile& input : inputs) {
    if (std::error_code absent; fs::equivalent(out, input.path, absent))
      fail("--out is ", out.string(), ", which is also an input. Choose another name: inputs are never overwritten.");
  }
  if (out.stem() == "adapter_model" && fs::exists(out.parent_path() / "adapter_config.json"))
    fail("--out is ", out.string(), ", which the adapter_config.json beside it would scale. Choose another name.");
}

void require_new_folder(const fs::path& out, const fs::path& model) {
  if (out.empty()) fail("--out is empty, but should name a new folder.");
  if (is_within(out, model))
    fail("--out is ", out.string(), ", which is within the model. Choose a new folder: inputs are never changed.");
  if (out.extension() == ".safetensors") {
    fail("--out is ", out.string(), ", but the model is a diffusers folder, and so is the result. ",
         "Name a new folder, or give --model a single file.");
  }
  if (fs::exists(out) && (!fs::is_directory(out) || !fs::is_empty(out)))
    fail("--out is ", out.string(), ", which exists. Choose a new folder.");
}

std::string run_action(const Arguments& arguments, Catalog& catalog) {
  const std::vector<WeightedFile> files = inputs_of(arguments);
  if (arguments.action == "info") {
    const Json info = adapter_info(files[0].path, catalog);
    return arguments.json ? info.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n"
                          : adapter_info_text(info);
  }
  const std::optional<Config> config =
      arguments.model.empty() ? std::nullopt : std::optional(config_from(arguments, catalog, Need::model));
  const fs::path location = config ? fs::path(config->model) : fs::path();
  const fs::path out = arguments.out.has_filename() ? arguments.out : arguments.out.parent_path();
  if (arguments.action == "bake" && !fs::is_regular_file(location)) {
    require_new_folder(out, location);
  } else {
    require_new_file(out, files, location);
    if (fs::is_directory(location) && is_within(out, location) && fs::exists(out))
      fail("--out is ", out.string(), ", which is a part of the model. Choose another name.");
  }
  const auto model = config ? std::make_unique<const StoredModel>(*config) : nullptr;
  if (arguments.action == "bake") return bake_adapters(files, *model, out, catalog);

  const AdapterOutput output{
      .path = out,
      .rank = arguments.rank,
      .type = arguments.dtype.empty() ? std::nullopt : std::optional(type_named(arguments.dtype))};
  if (arguments.action != "convert") return merge_adapters(files, output, model.get(), catalog);
  return convert_adapter(files[0].path, arguments.form == "kohya" ? AdapterForm::kohya : AdapterForm::diffusers, output,
                         model.get(), catalog);
}

}  // namespace

void adapter_command(const Arguments& arguments, Catalog& catalog) {
  catch_stop_signals();
  notice_changed_files();
  const at::NoGradGuard no_grad;
  try {
    const std::string said = run_action(arguments, catalog);
    require_intact_mappings();
    std::cout << said;
  } catch (const Error& error) {
    const std::string message = printable(error.what());  // it may quote a stranger's keys
    if (message == error.what()) throw;
    fail(message);
  }
}

}  // namespace gesso
