#include "model/layouts.h"

#include <gesso/error.h>
#include <gesso/runtime/on_host.h>

#include "util/text.h"

namespace gesso {
namespace {

using Form = Original::Form;

constexpr std::string_view way_out =
    "The weights do not belong to this model's config. Check the file, or download it again.";

/// The declared tensors that one tensor in a file holds, stacked by rows.
struct Group {
  Form form = Form::same;
  std::vector<WeightState::InFiles> members;

  Shape shape() const {
    Shape whole = members[0].shape;
    for (size_t i = 1; i < members.size(); ++i) whole[0] += members[i].shape[0];
    if (form == Form::transposed) std::ranges::reverse(whole);
    if (form == Form::convolution && whole.size() == 2) whole.resize(4, 1);
    return whole;
  }
};

enum class Names : bool { declared, original };

std::map<std::string, Group> groups_of(const Network& network, Names names) {
  std::map<std::string, Group> groups;
  for (const auto& weight : network.weights) {
    for (const WeightState::InFiles& stored : weight->stored) {
      const bool renamed = names == Names::original && network.spec.original;
      const Original place = renamed ? network.spec.original(stored.name) : Original{.name = stored.name};
      groups[place.name].form = place.form;
      groups[place.name].members.push_back(stored);
    }
  }
  return groups;
}

/// What ComfyUI's fp8 files have beside the weights.
bool is_about_fp8(const std::string& name) {
  return std::ranges::any_of(
      std::array{".scale_weight", ".weight_scale", ".scale_input", ".input_scale", ".comfy_quant", "scaled_fp8"},
      [&](const char* suffix) { return name.ends_with(suffix); });
}

void add_members(std::map<std::string, FileTensor>& found, const Group& group, const FileTensor& whole) {
  int64_t row = 0;
  for (const auto& [name, shape] : group.members) {
    const Tensor view = group.members.size() == 1 ? whole.view : whole.view.narrow(0, row, shape[0]);
    found.emplace(name, FileTensor{.view = view, .scale = whole.scale, .form = group.form, .shape = shape});
    row += shape[0];
  }
}

}  // namespace

Tensor FileTensor::value() const {
  const OnHost host;
  Tensor result = scale.defined() ? view.to(at::kFloat).mul_(scale.to(at::kFloat).reshape({})) : view;
  if (form == Form::halves_swapped) result = swap_halves(result.to(at::kFloat));
  return (form == Form::transposed ? result.t() : result).reshape(shape);
}

void FileTensor::copy_to(const Tensor& destination, int64_t first_row) const {
  destination.detach().copy_(destination.dim() == 0 ? value() : value().narrow(0, first_row, destination.size(0)));
  MappedFile::release(bytes_of(view));
}

TensorMap parts_of(const WeightState& weight, const Tensor& whole) {
  TensorMap views;
  int64_t row = 0;
  for (const auto& [name, shape] : weight.stored) {
    views[name] = whole.detach().narrow(0, row, shape[0]);
    row += shape[0];
  }
  return views;
}

std::map<std::string, FileTensor> open_stored(const StoredTensors& stored) {
  TensorMap all;
  for (const fs::path& file : stored.files) all.merge(TensorMap(Safetensors(file).tensors()));
  std::map<std::string, FileTensor> found;
  for (const auto& [name, shape] : stored.shapes) {
    if (is_about_fp8(name)) continue;
    FileTensor& tensor = found[name] = {.view = all.at(stored.prefix + name), .shape = shape};
    if (!name.ends_with(".weight")) continue;
    for (const char* suffix : {"scale_weight", "weight_scale"}) {
      const auto scale = all.find(concat(stored.prefix, name.substr(0, name.rfind('.') + 1), suffix));
      if (scale != all.end()) tensor.scale = scale->second;
    }
  }
  return found;
}

std::map<std::string, FileTensor> open_weights(const Network& network, const StoredTensors& stored) {
  const std::string where = (stored.files.size() == 1 ? stored.files[0] : stored.files.at(0).parent_path()).string();
  const auto declared = groups_of(network, Names::declared);
  auto known = declared;
  known.merge(groups_of(network, Names::original));

  std::map<std::string, FileTensor> found;
  std::vector<std::string> unexpected;
  for (const auto& [name_in_file, tensor] : open_stored(stored)) {
    const auto name = network.spec.known_name ? network.spec.known_name(name_in_file) : name_in_file;
    if (!name) continue;
    const auto group = known.find(*name);
    if (group == known.end()) {
      unexpected.push_back(stored.prefix + name_in_file);
    } else if (!tensor.view.is_floating_point()) {
      fail(where, ": ", name_in_file, " is quantised (", tensor.view.scalar_type(),
           "). Use the model's fp32, fp16, bf16 or fp8 weights.");
    } else if (tensor.shape != group->second.shape()) {
      fail(where, ": ", name_in_file, " has the shape ", tensor.view.sizes(), ", but should have ",
           at::IntArrayRef(group->second.shape()), ". ", way_out);
    } else {
      add_members(found, group->second, tensor);
    }
  }

  std::vector<std::string> missing;
  for (const auto& [name, group] : declared) {
    if (!found.contains(name)) missing.push_back(name);
  }
  const auto report = [](const std::vector<std::string>& names, std::string_view what) {
    return names.empty() ? "" : concat(counted(std::ssize(names), what), " (", join_some(names, 3), "). ");
  };
  if (!missing.empty() || !unexpected.empty())
    fail(where, ": ", report(missing, "missing tensor"), report(unexpected, "unexpected tensor"), way_out);
  return found;
}

LazyTensors to_original(const Network& network, const LazyTensors& declared) {
  LazyTensors original;
  for (const auto& entry : groups_of(network, Names::original)) {
    const Group& group = entry.second;
    std::vector<LazyTensor> parts;
    parts.reserve(group.members.size());
    for (const auto& member : group.members) parts.push_back(declared.at(member.name));
    original[entry.first] = {.shape = group.shape(), .type = parts[0].type, .make = [parts, form = group.form] {
                               Tensors rows;
                               for (const LazyTensor& part : parts) rows.push_back(part.make());
                               Tensor whole = rows.size() == 1 ? rows[0] : at::cat(rows);
                               if (form == Form::halves_swapped) return swap_halves(whole);
                               return form == Form::transposed ? whole.t() : whole;
                             }};
  }
  return original;
}

}  // namespace gesso
