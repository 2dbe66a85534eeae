#include "adapter_tools/survey.h"

#include <set>

#include "adapter_tools/tools.h"
#include "util/text.h"

namespace gesso {
namespace {

bool is_read(const Survey::Layer& layer) { return layer.fault.empty(); }

/// The side of its filters: 1 for a 1x1 convolution, and 0 if it has none.
int64_t filter_side(const AdapterFile& file, const AdapterFile::Entry& entry) {
  int64_t side = 0;
  for (const auto& [suffix, key] : entry.keys) {
    if (const Tensor& tensor = file.contents().tensors().at(key); tensor.dim() == 4)
      side = std::max(side, tensor.size(3));
  }
  return side;
}

/// What the layer's count of rows or columns may be, the likeliest first. No kind states them, but each knows whether
/// it fits: a side of one of its matrices, or the product of two, or of one and a filter's area.
Shape possible_sides(const TensorMap& tensors, int64_t filter) {
  std::set<int64_t, std::greater<>> sides;
  for (const auto& [suffix, tensor] : tensors) {
    if (tensor.dim() > 0 && tensor.numel() > 0) sides.insert(tensor.size(-1));
  }
  Shape all(sides.begin(), sides.end());
  for (const int64_t side : sides) {
    if (filter > 1) all.push_back(side * filter * filter);
    for (const int64_t other : sides) {
      if (other <= side && other > 1) all.push_back(side * other);
    }
  }
  return all;
}

AdapterSite site_for(const std::string& stem, int64_t rows, int64_t columns, int64_t filter) {
  const Shape shape = filter > 1 ? Shape{rows, columns / (filter * filter), filter, filter} : Shape{rows, columns};
  return {.weight = Weight(std::make_shared<WeightState>(WeightState{.stored = {{stem, shape}}, .shape = shape})),
          .in = columns,
          .out = rows,
          .rows = {.count = rows},
          .pointwise = filter > 0,
          .window = filter > 1 ? std::optional(Window{.size = filter}) : std::nullopt,
          .path = stem};
}

std::string shapes_of(const AdapterFile& file, const AdapterFile::Entry& entry) {
  std::vector<std::string> shapes;
  shapes.reserve(entry.keys.size());
  for (const auto& [suffix, key] : entry.keys)
    shapes.push_back(concat(suffix, " ", file.contents().tensors().at(key).sizes()));
  return join(shapes);
}

}  // namespace

Survey::Survey(const fs::path& path, const AdapterKinds& kinds) : file_(path, kinds) {
  const size_t tensors = file_.contents().tensors().size();
  if (tensors == 0) fail(file_.path(), " has no tensors. Check that it is the right file.");
  if (const auto& unknown = file_.unknown_keys(); file_.entries().empty() || 2 * unknown.size() > tensors) {
    file_.refuse_unread_kinds();
    fail(file_.path(), " is not an adapter that Gesso reads: it has tensors such as ",
         unknown.empty() ? file_.embedding_keys()[0] : unknown[0], ". ", file_.way_out(), ".");
  }
  for (const AdapterFile::Entry& entry : file_.entries()) {
    between_layers();
    layers_.push_back(measure(entry));
  }
  if (std::ranges::none_of(layers_, is_read)) fail(fault());
}

std::shared_ptr<AttachedAdapter> Survey::read(const AdapterSite& site, StoredUpdate stored) const {
  stored.rows = site.rows;
  stored.as_exported = true;
  std::vector updates{std::move(stored)};
  auto adapter = file_.adapter_of(site, updates);
  return updates[0].tensors.empty() ? adapter : nullptr;
}

Survey::Layer Survey::measure(const AdapterFile::Entry& entry) const {
  const StoredUpdate stored = file_.read(entry, {}, {});
  const int64_t filter = filter_side(file_, entry);
  const int64_t stated_rows = file_.rows_in(entry);
  Layer layer{.entry = &entry, .site = {.out = stated_rows}};
  layer.is_difference =
      stated_rows > 0 && entry.keys.contains(entry.difference()) && entry.keys.size() == 1 + entry.keys.count("alpha");
  const Shape sides = possible_sides(stored.tensors, filter);
  if (layer.is_difference && (sides.empty() || stored.tensors.at(entry.difference()).dim() != 2)) return layer;

  std::string fault = concat(stored.name, " is no adapter of a kind that Gesso reads, or is damaged: it has ",
                             shapes_of(file_, entry), ". ", file_.way_out(), ".");
  for (const int64_t rows : stated_rows > 0 ? Shape{stated_rows} : sides) {
    for (const int64_t columns : sides) {
      if (filter > 1 && columns % (filter * filter) != 0) continue;
      const AdapterSite site = site_for(entry.stem, rows, columns, filter);
      try {
        const auto adapter = read(site, stored);
        if (!adapter && !layer.is_difference) continue;
        layer.site = site;
        if (!adapter) return layer;
        layer.kind = adapter->kind();
        layer.rank = adapter->own().rank();
        layer.is_low_rank = adapter->low_rank().has_value();
        return layer;
      } catch (const Error& error) {
        if (!std::string_view(error.what()).starts_with(stored.name + " does not fit")) fault = error.what();
      }
    }
  }
  layer.fault = fault;
  return layer;
}

bool Survey::is_in_kohyas_form() const {
  const auto has_dots = [](const Layer& layer) { return layer.entry->stem.find('.') != std::string::npos; };
  return 2 * std::ranges::count_if(layers_, has_dots) < std::ssize(layers_);
}

at::ScalarType Survey::type() const {
  std::set<at::ScalarType> types;
  for (const auto& [key, tensor] : file_.contents().tensors()) {
    if (tensor.numel() > 1) types.insert(at::isFloat8Type(tensor.scalar_type()) ? at::kBFloat16 : tensor.scalar_type());
  }
  return types.size() == 1 && at::isReducedFloatingType(*types.begin()) ? *types.begin() : at::kFloat;
}

std::string Survey::fault() const {
  if (const auto& unknown = file_.unknown_keys(); !unknown.empty()) {
    return concat(file_.path(), " has ", counted(std::ssize(unknown), "tensor"), " that Gesso does not read (",
                  join_some(unknown, 3), "). ", file_.way_out(), ".");
  }
  const auto faulty = std::ranges::find_if_not(layers_, is_read);
  return faulty != layers_.end() ? faulty->fault : "";
}

ops::Lora Survey::update_of(const Layer& layer) const {
  return read(layer.site, file_.read(*layer.entry, {}, {}))->update();
}

}  // namespace gesso
