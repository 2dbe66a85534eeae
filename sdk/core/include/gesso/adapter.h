#pragma once

#include <gesso/component.h>
#include <gesso/layers.h>
#include <gesso/ops.h>

#include <functional>
#include <memory>
#include <optional>

/// Adapters: small trained changes to the layers of a frozen model. Since SDK 1.1.
namespace gesso {

/// What the host must know of a kind of adapter, and which of its own keys under [adapter] apply to it.
struct AdapterTraits {
  /// Whether it reads the options "rank", an integer, and "alpha", a number.
  bool has_rank = false;
  /// Whether `apply` uses its dropout, for `adapter.dropout`.
  bool takes_dropout = false;
  /// Whether every layer has `low_rank`. That gives an export in diffusers' form and `max_norm`, and with
  /// `takes_dropout` also `rank_dropout` and `module_dropout`.
  bool is_low_rank = false;
  /// Whether it is offered convolutions too. Its default layers then include the family's preset "convolutions".
  bool takes_convolutions = false;
  /// Whether it changes no layer, and stands for the family's side network of its name; see `SideNetworks`.
  bool is_side_network = false;
  /// In place of the family's default layers, if there are any.
  std::vector<std::string> default_targets;
  /// Whether the layers have `to_diffusers`, for a kind that is not of low rank.
  bool has_diffusers_form = false;
  /// The share of an optimizer's default learning rate that suits it.
  double default_rate_share = 1;
  /// For the header of exported files. These win over the family's.
  std::map<std::string, std::string> metadata;
};

/// Some rows of a layer's matrix. Files may have a fused matrix by its parts, or with its halves in the other order.
struct RowSpan {
  int64_t first = 0, count = 0;
  std::string part;             ///< the declared path of a part; empty for the original layout's whole matrix
  bool halves_swapped = false;  ///< whether files have the rows in that order

  /// Either way between the order in files and the layer's own.
  Tensor reordered(const Tensor& x, int64_t axis = 0) const {
    if (!halves_swapped) return x;
    const Tensors halves = x.chunk(2, axis);
    return at::cat({halves[1], halves[0]}, axis);
  }
};

/// A layer that an adapter is for.
struct AdapterSite {
  Weight weight;                 ///< [out, in], or a convolution's
  int64_t in = 0, out = 0;       ///< a convolution counts as a matrix, with a column for each place in a filter
  RowSpan rows;                  ///< all of them, as an export has them
  at::Device device = at::kCPU;  ///< where the adapter's tensors belong; meta for a plan
  bool pointwise = false;        ///< whether files hold it as a convolution
  std::optional<Window> window;  ///< set if it is run as one
  std::string path;              ///< as declared; of its first part

  /// A matrix in the shape that such a file gives it.
  Tensor as_stored(const Tensor& matrix) const { return pointwise ? matrix.unsqueeze(2).unsqueeze(3) : matrix; }
  /// The same for a matrix with the layer's own columns.
  Tensor as_filters(const Tensor& matrix) const {
    return window ? matrix.reshape({matrix.size(0), -1, window->size, window->size}) : as_stored(matrix);
  }
};

/// What a file has under one layer's name.
struct StoredUpdate {
  /// In fp32 on the CPU, by their suffixes. Take out what is used: the host refuses a file of which any is left.
  TensorMap tensors;
  std::string name;  ///< the file and the key, for messages
  RowSpan rows;
  bool as_exported = false;  ///< whether it is for the whole layer, under the name that Gesso would give it
  /// From a PEFT config that came with the file.
  std::optional<double> peft_alpha, peft_rank;
  bool rank_stabilised = false;

  /// Undefined if there is none.
  Tensor take(const std::string& suffix) {
    const auto entry = tensors.extract(suffix);
    return entry.empty() ? Tensor() : entry.mapped();
  }

  [[noreturn]] void does_not_fit(const AdapterSite& site) const {
    fail(name, " does not fit that layer, which is [", rows.count, ", ", site.in,
         "]. Use the model that this adapter was made for.");
  }
};

/// An update of low rank is scaled by alpha / rank.
struct RankAndScale {
  int64_t rank = 0;
  double scale = 1;
};

/// One layer's adapter. The host owns it. All that training changes must be among `tensors`.
class GESSO_API LayerAdapter : public Extensible {
 public:
  /// Takes features of the adapter's own, [B, ..., features]. It is empty while nothing is dropped.
  using Dropout = std::function<Tensor(const Tensor&)>;

  /// Always the same tensors, in fp32 on the site's device. The host trains and saves them in place, and
  /// may first move their values to other memory, so keep no view of them.
  virtual TensorMap tensors() const = 0;

  /// The layer's output, which without the adapter is `ops::run(layer)`. The change that the adapter makes to it is
  /// multiplied by `strength`. As a block's body, it has no side effects, draws nothing and reads no value.
  virtual Tensor apply(ops::Linear layer, double strength, const Dropout& dropout) const = 0;

  /// On a convolution, in place of `apply`: what it adds to the output. `dropout` takes the features as the last axis.
  virtual Tensor added_to(const ops::Convolution& /*layer*/, const Dropout& /*dropout*/) const {
    fail("An adapter that takes convolutions has no `added_to`. Tell its author.");
  }

  /// If all that it does is to add this update, of its own tensors. The host then fuses that into the layer's product,
  /// and calls `apply` only for dropout.
  virtual std::optional<ops::Lora> low_rank() const { return std::nullopt; }

  /// For the plan, and the header of exports.
  virtual std::optional<RankAndScale> rank() const { return std::nullopt; }

  /// Called once before it is trained, when the site's weight has its values. It may replace the tensors.
  virtual void start_training(const AdapterSite& /*site*/) {}

  /// What `AdapterKind::read` takes back: by `RowSpan::part`, and then by suffix. The weight has its values.
  virtual std::map<std::string, TensorMap> to_kohya(const AdapterSite& site) const = 0;

  /// By whole keys.
  virtual TensorMap to_diffusers(const AdapterSite& /*site*/) const { return {}; }
};

/// The host chooses the layers, names them in files, and draws the dropout. Autograd is off in every call.
class GESSO_API AdapterKind : public Component {
 public:
  /// The layer's next seeded draw: uniform within the bound, on the site's device, and the same on every device.
  using Uniform = std::function<Tensor(const Shape& shape, double bound)>;

  virtual AdapterTraits traits(const Options& options) const = 0;

  /// One that leaves the layer's output as it is; or null, for a layer that it does not take. The weight has its
  /// values.
  virtual std::unique_ptr<LayerAdapter> create(const AdapterSite& site, const Uniform& uniform,
                                               const Options& options) const = 0;

  /// From each way in which files end the keys of its tensors, after a dot, to its suffix in `StoredUpdate`.
  virtual std::map<std::string, std::string> suffixes() const = 0;

  /// Null, with nothing taken, if they are of another kind. There are several, in the order of their rows, only where
  /// another trainer has saved a fused matrix by its parts. The weight may have no values yet.
  virtual std::unique_ptr<LayerAdapter> read(const AdapterSite& site, std::vector<StoredUpdate>& updates) const = 0;

  /// How many rows such tensors change, or 0 if that is not known. It tells a fused matrix from a part of its name.
  virtual int64_t rows_in(const TensorMap& /*tensors*/) const { return 0; }
};

}  // namespace gesso
