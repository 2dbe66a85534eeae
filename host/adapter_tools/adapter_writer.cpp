#include "adapter_tools/adapter_writer.h"

#include <fcntl.h>

#include <iomanip>

#include "files/safetensors.h"
#include "memory/device.h"
#include "util/printable.h"
#include "util/text.h"

namespace gesso {
namespace {

/// Rounded down, so that only all is 100%.
std::string percent(double share) {
  return concat(std::fixed, std::setprecision(1), std::floor(1000 * share + 1e-6) / 10, "%");
}

}  // namespace

AdapterWriter::AdapterWriter(AdapterOutput output, at::ScalarType inputs_type)
    : output_(std::move(output)),
      inputs_type_(inputs_type),
      draft_(output_.path),
      spool_(draft_.path(), O_WRONLY | O_CREAT | O_EXCL) {}

void AdapterWriter::add(const std::string& key, const Tensor& values) {
  between_layers();
  const Tensor wide = values.to(at::kFloat).contiguous();
  if (!tensors_.try_emplace(key, Spooled{wide.sizes().vec(), size_}).second) return;
  if (wide.dim() > 0) fits_inputs_type_ = fits_inputs_type_ && wide.to(inputs_type_).to(at::kFloat).equal(wide);
  spool_.write(bytes_of(wide));
  size_ += wide.nbytes();
}

void AdapterWriter::add(const FactorKeys& keys, const AdapterSite& site, ops::Lora update) {
  highest_rank_ = std::max(highest_rank_, update.down.size(0));
  if (output_.rank) update = truncated(keys.stem, update);
  const int64_t rank = update.down.size(0);
  if (keys.alpha.empty()) update.up = update.up * std::exchange(update.scale, 1);
  add(keys.down, site.as_filters(update.down));
  add(keys.up, site.as_stored(update.up));
  if (!keys.alpha.empty()) add(keys.alpha, at::scalar_tensor(update.scale * static_cast<double>(rank)));
  ++ranks_.at(site.window && site.window->size > 1 ? 1 : 0)[{rank, update.scale}];
}

// With up = QR and down' = Q'R', the update's singular values are those of the small matrix R R'', so the update is
// never formed.
ops::Lora AdapterWriter::truncated(const std::string& stem, const ops::Lora& update) {
  const auto [left, left_core] = at::linalg_qr(update.up.to(at::kDouble) * update.scale);
  const auto [right, right_core] = at::linalg_qr(update.down.to(at::kDouble).t());
  const Tensor core = left_core.mm(right_core.t());
  const double all = core.square().sum().item<double>();
  if (!std::isfinite(all)) fail(stem, " overflows. Use smaller weights.");
  squares_ += all;
  if (update.down.size(0) <= *output_.rank) {
    squares_kept_ += all;
    return update;
  }
  const auto [u, singular, vh] = at::linalg_svd(core, /*full_matrices=*/false);
  const int64_t rank = std::min(*output_.rank, singular.size(0));
  const double kept = singular.narrow(0, 0, rank).square().sum().item<double>();
  squares_kept_ += kept;
  if (all > 0 && std::sqrt(kept / all) < least_share_) {
    least_share_ = std::sqrt(kept / all);
    least_kept_ = stem;
  }
  const Tensor roots = singular.narrow(0, 0, rank).sqrt();
  return {.down = (roots.unsqueeze(1) * vh.narrow(0, 0, rank)).mm(right.t()).to(at::kFloat),
          .up = left.mm(u.narrow(1, 0, rank) * roots).to(at::kFloat),
          .scale = 1};
}

std::optional<RankAndScale> AdapterWriter::usual_rank(bool of_convolutions) const {
  const auto& counts = ranks_.at(of_convolutions ? 1 : 0);
  if (counts.empty()) return std::nullopt;
  const auto [rank, scale] = std::ranges::max_element(counts, {}, [](const auto& one) { return one.second; })->first;
  return RankAndScale{rank, scale};
}

std::string AdapterWriter::describe_loss() const {
  if (highest_rank_ <= *output_.rank)
    return concat("No layer has a rank above ", *output_.rank, ", so 100% of the update is kept.\n");
  const std::string least =
      least_share_ < 0.9995 ? concat("; the least is ", percent(least_share_), ", in ", printable(least_kept_)) : "";
  return concat("Rank ", highest_rank_, " -> ", *output_.rank, " keeps ",
                percent(squares_ > 0 ? std::sqrt(squares_kept_ / squares_) : 1), " of the update (Frobenius norm)",
                least, ".\n");
}

std::string AdapterWriter::finish(const Metadata& metadata) const {
  const bool is_rounded_anyway = output_.rank && highest_rank_ > *output_.rank;
  const at::ScalarType type = output_.type.value_or(fits_inputs_type_ || is_rounded_anyway ? inputs_type_ : at::kFloat);
  const MappedFile spooled(draft_.path());
  LazyTensors tensors;
  for (const auto& entry : tensors_) {
    const at::ScalarType own = entry.second.shape.empty() ? at::kFloat : type;
    tensors[entry.first] = {.shape = entry.second.shape, .type = own, .make = [&spooled, &entry, own] {
                              between_layers();
                              const auto& [shape, offset] = entry.second;
                              const Tensor values = at::empty(shape, own);
                              copy_from_file(values,
                                             at::from_blob(const_cast<char*>(spooled.bytes().data()) + offset, shape));
                              return require_finite(values, entry.first);
                            }};
  }
  write_safetensors(output_.path, tensors, metadata);
  const std::string why =
      output_.type || type == inputs_type_
          ? ""
          : concat(" ", name_of(inputs_type_), " would round it; --dtype ", name_of(inputs_type_), " accepts that.");
  return concat(output_.rank ? describe_loss() : "", "Wrote ", printable(output_.path), " (",
                format_bytes(static_cast<int64_t>(fs::file_size(output_.path))), ", ", name_of(type), ").", why, "\n");
}

}  // namespace gesso
