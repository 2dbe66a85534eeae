#include "model/layouts.h"

#include <ATen/ceil_div.h>
#include <gesso/error.h>

#include "files/gguf_header.h"
#include "model/weight_files.h"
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
    if (form == Form::flat) return {c10::multiply_integers(whole)};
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
      groups[place.name].form = stored.pointwise ? Form::convolution : place.form;
      groups[place.name].members.push_back(stored);
    }
  }
  return groups;
}

/// Files may have either name.
std::map<std::string, Group> all_groups_of(const Network& network) {
  auto groups = groups_of(network, Names::declared);
  groups.merge(groups_of(network, Names::original));
  return groups;
}

/// `parts` are its members' values.
LazyTensor stacked(const Group& group, const std::vector<LazyTensor>& parts) {
  return {.shape = group.shape(), .type = parts[0].type, .make = [parts, form = group.form] {
            Tensors rows;
            for (const LazyTensor& part : parts) rows.push_back(part.make());
            Tensor whole = rows.size() == 1 ? rows[0] : at::cat(rows);
            if (form == Form::halves_swapped) return swap_halves(whole);
            return form == Form::transposed ? whole.t() : whole;
          }};
}

/// Undoes what a format does to shapes: one pads the sides, and ggml adds or drops sides of one.
std::optional<FileTensor> in_shape(const FileTensor& tensor, const Shape& shape, bool from_gguf) {
  if (tensor.shape == shape) return tensor;
  const auto without_ones = [](Shape sides) { return std::erase(sides, 1), sides; };
  if (from_gguf && without_ones(tensor.shape) == without_ones(shape))
    return tensor.with_values(shape, [shape](const Tensor& x) { return x.reshape(shape); });
  const auto padded = [&](size_t axis) { return at::round_up(shape[axis], tensor.padded_to); };
  if (shape.size() != 2 || tensor.shape != Shape{padded(0), padded(1)}) return std::nullopt;
  FileTensor rows = tensor.narrow(0, shape[0]);
  if (rows.shape == shape) return rows;
  return rows.with_values(shape, [shape](const Tensor& x) { return x.narrow(1, 0, shape[1]); });
}

std::optional<FileTensor> widened(const FileTensor& tensor, const WeightState::InFiles& declared) {
  const Shape& shape = declared.shape;
  if (declared.stored_in == 0 || tensor.shape != Shape{shape[0], declared.stored_in, shape[2], shape[3]})
    return std::nullopt;
  return tensor.with_values(shape, [added = shape[1] - declared.stored_in](const Tensor& x) {
    return at::constant_pad_nd(x.to(at::kFloat), {0, 0, 0, 0, 0, added});
  });
}

void add_members(FileTensors& found, const Group& group, const FileTensor& whole) {
  for (int64_t row = 0; const WeightState::InFiles& member : group.members) {
    const Shape& shape = member.shape;
    FileTensor part = group.members.size() == 1 ? whole : whole.narrow(std::exchange(row, row + shape[0]), shape[0]);
    if (group.form == Form::halves_swapped) part = part.with_rows([](const Tensor& x) { return swap_halves(x); });
    if (group.form == Form::transposed) part = part.with_values(shape, [](const Tensor& x) { return x.t(); });
    if (part.shape != shape) part = part.with_values(shape, [shape](const Tensor& x) { return x.reshape(shape); });
    found.emplace(member.name, std::move(part));
  }
}

}  // namespace

TensorMap parts_of(const WeightState& weight, const Tensor& whole) {
  TensorMap views;
  int64_t row = 0;
  for (const WeightState::InFiles& part : weight.stored) {
    views[part.name] = whole.detach().narrow(0, row, part.shape[0]);
    row += part.shape[0];
  }
  return views;
}

FileTensors open_weights(const Network& network, const StoredTensors& stored) {
  const std::string where = (stored.files.size() == 1 ? stored.files[0] : stored.files.at(0).parent_path()).string();
  const auto declared = groups_of(network, Names::declared);
  const auto known = all_groups_of(network);

  const bool from_gguf = is_gguf(MappedFile(stored.files[0]).bytes());
  FileTensors found;
  std::vector<std::string> unexpected;
  for (const auto& [name_in_file, tensor] : open_stored(stored)) {
    const auto name = network.spec.known_name ? network.spec.known_name(name_in_file) : name_in_file;
    if (!name) continue;
    const auto group = known.find(*name);
    if (group == known.end()) {
      unexpected.push_back(stored.prefix + name_in_file);
    } else if (!at::isFloatingType(tensor.type)) {
      fail(where, ": ", name_in_file, " is quantised (", tensor.type, ") in a way that the file does not describe. ",
           "Use the model's fp32, fp16, bf16 or fp8 file, a GGUF, or ComfyUI's NVFP4 or int8 file.");
    } else if (const auto fitted = in_shape(tensor, group->second.shape(), from_gguf)) {
      add_members(found, group->second, *fitted);
    } else if (const auto grown = widened(tensor, group->second.members[0])) {
      add_members(found, group->second, *grown);
    } else {
      fail(where, ": ", name_in_file, " has the shape ", at::IntArrayRef(tensor.shape), ", but should have ",
           at::IntArrayRef(group->second.shape()), ". ", way_out);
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
    original[entry.first] = stacked(group, parts);
  }
  return original;
}

LazyTensors as_stored(const Network& network, const StoredTensors& stored, const LazyTensors& declared) {
  const auto groups = all_groups_of(network);
  const auto is_given = [&](const WeightState::InFiles& member) { return declared.contains(member.name); };
  LazyTensors tensors;
  for (const auto& [name_in_file, shape] : stored.shapes) {
    const auto name = network.spec.known_name ? network.spec.known_name(name_in_file) : name_in_file;
    const auto group = name ? groups.find(*name) : groups.end();
    if (group == groups.end() || std::ranges::none_of(group->second.members, is_given)) continue;
    std::vector<LazyTensor> parts;
    for (const WeightState::InFiles& member : group->second.members) {
      const auto zeros = [sides = member.shape] { return at::zeros(sides); };
      parts.push_back(is_given(member) ? declared.at(member.name) : LazyTensor{.shape = member.shape, .make = zeros});
    }
    tensors[name_in_file] = stacked(group->second, parts);
  }
  return tensors;
}

}  // namespace gesso
