#include "trainables/model_export.h"

#include "files/atomic_write.h"
#include "model/layouts.h"
#include "util/json.h"

namespace gesso {
namespace {

/// Quantised ones are widened to `type`.
LazyTensors from_files(const FileTensors& stored, at::ScalarType type) {
  LazyTensors tensors;
  for (const auto& entry : stored) {
    const FileTensor& tensor = entry.second;
    const at::ScalarType kept = tensor.quantised.empty() ? tensor.type : type;
    tensors[entry.first] = {.shape = tensor.shape, .type = kept, .make = [tensor, kept] {
                              Tensor value = at::empty(tensor.shape, kept);
                              tensor.copy_to(value);
                              return value;
                            }};
  }
  return tensors;
}

bool is_trained(const Network& network) {
  return std::ranges::any_of(network.weights, [](const auto& weight) { return Weight(weight).trainable(); });
}

/// By their declared names.
LazyTensors current_weights(const OpenedModel& opened, const Network& network, at::ScalarType type) {
  if (!is_trained(network)) return from_files(opened.tensors(network), type);
  LazyTensors tensors;
  for (const auto& weight : network.weights) {
    for (const WeightState::InFiles& part : weight->stored) {
      tensors[part.name] = {
          .shape = part.shape_in_files(), .type = type, .make = [weight, name = part.name] {
            const Tensor whole = weight->residence != nullptr ? weight->residence->whole_value(*weight) : weight->value;
            return parts_of(*weight, whole.detach()).at(name);
          }};
    }
  }
  return tensors;
}

}  // namespace

std::string index_of_parts(const std::string& index, const fs::path& folder) {
  Json parts = parse_json(index, "model_index.json");
  for (const auto& [name, value] : parts.items()) {
    if (value.is_array() && !value.empty() && value[0].is_string() && !fs::exists(folder / name))
      value = {nullptr, nullptr};
  }
  return to_text(parts, 2) + "\n";
}

void write_model_folder(const fs::path& folder, const OpenedModel& opened, at::ScalarType type) {
  const ModelSource& source = opened.source();
  std::map<std::string, LazyTensors> weights;
  for (const auto& network : opened.networks()) {
    const NetworkSpec& spec = network->spec;
    // A part of the model's own folder is passed on whole, with any layers that Gesso does not read.
    const bool passed_on = !is_trained(*network) && !source.is_located(spec.folder);
    const auto is_its = [&](const TextEncoder* encoder) { return encoder->folder() == spec.folder; };
    const bool of_transformers = std::ranges::any_of(opened.model().text_encoders(), is_its);
    weights[concat(spec.folder, of_transformers ? "/model" : "/diffusion_pytorch_model", ".safetensors")].merge(
        passed_on ? from_files(open_stored(source.weights(spec, /*whole=*/true)), type)
                  : current_weights(opened, *network, type));
  }

  write_folder(folder, [&](const fs::path& temporary) {
    for (const auto& [name, tensors] : weights) write_safetensors(temporary / name, tensors, {{"format", "pt"}});
    for (const auto& [name, file] : source.tokenizer_files()) write_file(temporary / name, MappedFile(file).bytes());
    auto configs = source.configs();
    const auto index = configs.extract("model_index.json");
    for (const auto& [name, contents] : configs) write_file(temporary / name, contents);
    if (index) write_file(temporary / index.key(), index_of_parts(index.mapped(), temporary));
  });
}

void write_side_network(const fs::path& folder, const OpenedModel& opened, at::ScalarType type) {
  write_folder(folder, [&](const fs::path& temporary) {
    write_safetensors(temporary / "diffusion_pytorch_model.safetensors",
                      current_weights(opened, *opened.side_network(), type), {{"format", "pt"}});
    write_file(temporary / "config.json", opened.source().configs().at(side_config));
  });
}

void write_single_file(const fs::path& file, const OpenedModel& opened, at::ScalarType type, const Metadata& metadata) {
  TensorMap markers;
  for (const std::string& name : opened.info().single_file_markers) markers[name] = at::empty({0});
  LazyTensors all = lazily(markers);
  for (const auto& network : opened.networks()) {
    const auto& prefix = network->spec.single_file_prefix;
    if (!prefix) continue;
    for (const auto& [name, tensor] : to_original(*network, current_weights(opened, *network, type)))
      all[*prefix + name] = tensor;
  }
  write_safetensors(file, all, metadata);
}

}  // namespace gesso
