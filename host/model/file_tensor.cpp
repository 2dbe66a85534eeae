#include "model/file_tensor.h"

#include <gesso/runtime/on_host.h>

#include "files/safetensors.h"

namespace gesso {
namespace {

Stored both(const Stored& stored, const std::function<Tensor(const Tensor&)>& change) {
  return {change(stored.values), stored.scales.defined() ? change(stored.scales) : Tensor()};
}

}  // namespace

FileTensor FileTensor::plain(const Tensor& view) {
  return {
      .shape = view.sizes().vec(), .type = view.scalar_type(), .read = [view] { return Stored{view}; }, .mapped = view};
}

FileTensor FileTensor::packed(Shape shape, std::shared_ptr<const Packing> packing, std::function<Stored()> rows,
                              Tensor mapped) {
  FileTensor tensor{.shape = std::move(shape), .quantised = packing->name, .mapped = std::move(mapped)};
  if (tensor.shape.size() == 2 && tensor.mapped.size(0) == tensor.shape[0]) {
    tensor.packing = std::move(packing);
    tensor.read = std::move(rows);
  } else {
    tensor.read = [packing, rows, sizes = tensor.shape] {
      return Stored{packing->widen(rows(), at::kFloat).view(sizes)};
    };
  }
  return tensor;
}

FileTensor FileTensor::narrow(int64_t first_row, int64_t rows) const {
  if (rows == shape.at(0)) return *this;
  const auto some = [=](const Tensor& all) { return all.narrow(0, first_row, rows); };
  FileTensor part = with_rows(some);
  part.shape[0] = rows;
  if (mapped.defined() && mapped.size(0) == shape[0]) part.mapped = some(mapped);
  return part;
}

FileTensor FileTensor::with_rows(const std::function<Tensor(const Tensor&)>& reorder) const {
  FileTensor changed = *this;
  changed.read = [all = read, reorder] { return both(all(), reorder); };
  return changed;
}

FileTensor FileTensor::with_values(Shape new_shape, const std::function<Tensor(const Tensor&)>& change) const {
  FileTensor changed = *this;
  changed.shape = std::move(new_shape);
  changed.packing.reset();
  changed.read = [before = *this, change] { return Stored{change(before.value())}; };
  return changed;
}

Tensor FileTensor::value() const {
  const OnHost host;
  return packing ? packing->widen(read(), at::kFloat) : read().values;
}

void FileTensor::for_rows(const std::function<void(int64_t, const Tensor&)>& visit) const {
  constexpr int64_t values_at_a_time = 1 << 20;
  if (!packing) {
    visit(0, value());
    return release();
  }
  const OnHost host;
  const Stored all = read();
  const int64_t step = std::max<int64_t>(1, values_at_a_time / shape[1]);
  for (int64_t row = 0; row < shape[0]; row += step)
    visit(row, packing->widen(both(all, [&](const Tensor& x) { return x.slice(0, row, row + step); }), at::kFloat));
  release();
}

void FileTensor::copy_to(const Tensor& destination) const {
  const Tensor all = destination.detach();
  for_rows(
      [&](int64_t row, const Tensor& values) { (packing ? all.narrow(0, row, values.size(0)) : all).copy_(values); });
}

void FileTensor::release() const {
  if (mapped.defined()) MappedFile::release(bytes_of(mapped));
}

}  // namespace gesso
