#pragma once

#include <gesso/family_extensions.h>
#include <gesso/layers.h>
#include <gesso/lora_copies.h>
#include <gesso/runtime/quantized.h>

/// What lies behind the handles that plugins hold. Only the host sees it, so it may change in any release.
namespace gesso {

/// Brings weights to the device that do not stay there.
class GESSO_API Residence {
 public:
  virtual ~Residence() = default;
  /// The result is valid for as long as it is held.
  virtual Stored fetch(const WeightState& weight) = 0;
  /// A trained weight's values as the optimizer has them, on the device or the host.
  virtual Tensor whole_value(const WeightState& weight) = 0;
};

struct WeightState {
  /// One tensor in the files. Several are stacked by rows.
  struct InFiles {
    std::string name;
    Shape shape;
    bool pointwise = false;  ///< whether the files have this matrix as a 1x1 convolution
    int64_t stored_in = 0;   ///< if not 0, the files have only so many of its input channels

    Shape shape_in_files() const { return pointwise ? Shape{shape[0], shape[1], 1, 1} : shape; }
  };

  std::vector<InFiles> stored;
  Shape shape;
  bool is_buffer = false;
  /// Undefined until loaded. With a residence it is what that keeps: a copy on the host, a shard, or nothing.
  Tensor value;
  /// What takes the gradient, if it is trained: `value` itself, or with a residence a stand-in without memory.
  Tensor leaf;
  Residence* residence = nullptr;
  at::ScalarType compute_type = at::kFloat;
  Format format = Format::plain;
  Tensor scales;
  /// Whether it is the matrix of a linear layer in a block. Only those are ever quantised.
  bool is_block_matrix = false;
  /// Set if it is such a matrix and its file is quantised, so that it can be held as the file has it.
  std::shared_ptr<const Packing> packing;
  /// What an adapter's file adds to a bias, a norm or an embedding, in fp32 on the device. It is never trained.
  Tensor offset;
  std::optional<LoraCopies> lora_copies;
  /// Of an embedding: the rows of new tokens, which follow its own. They are in fp32 on the device.
  Tensors new_rows;
};

struct EmbeddingTable {
  GESSO_API static WeightState& of(const Embedding& embedding);
};

struct LinearSite;

/// Matrices that take the same input. If they are frozen and alike, the host may load them as rows of `whole`.
struct Joined {
  std::shared_ptr<WeightState> whole;
  std::vector<std::shared_ptr<WeightState>> members;
  std::vector<std::shared_ptr<LinearSite>> layers;
};

/// Changes what a linear layer or a convolution computes.
class GESSO_API Adapter {
 public:
  virtual ~Adapter() = default;
  /// Whether it changes anything at present. The next three are asked only if it does.
  virtual bool is_on() const { return true; }
  /// `base` is the layer as it is without this adapter.
  virtual Tensor apply(ops::Linear base) const = 0;
  virtual Tensor added_to(const ops::Convolution& /*base*/) const { return {}; }
  /// The update, if adding that is all it does at present.
  virtual std::optional<ops::Lora> low_rank() const { return std::nullopt; }
  /// All its values, in fp32.
  virtual TensorMap tensors() const = 0;
};

/// A linear layer, or a convolution as the matrix of its filters.
struct LinearSite {
  std::vector<Linear::Part> parts;  ///< named by their whole paths
  int64_t in = 0, out = 0;
  std::optional<Window> window;
  bool in_block = false, unused = false;
  Weight weight, bias;
  std::shared_ptr<WeightState> weight_state, bias_state;
  std::shared_ptr<Adapter> adapter;              ///< the one that is trained and exported
  std::vector<std::shared_ptr<Adapter>> frozen;  ///< beside it
};

/// The updates of layers that are rows of one matrix. Nothing if an adapter does more than to add one.
GESSO_API std::optional<std::vector<ops::Lora>> stacked_loras(const std::vector<std::shared_ptr<LinearSite>>& layers);

/// Tensors on their way to the host.
struct Offloaded {
  std::function<void()> settle;  ///< frees them on the device, once its other work has been queued
  std::function<Tensors()> give_back;
};

struct BlockState {
  std::string path, class_name;
  BlockBody body;
  std::vector<std::shared_ptr<WeightState>> weights;
  std::vector<std::shared_ptr<LinearSite>> layers;
  /// Keep only the inputs, and run the body again in backward.
  bool checkpointed = false;
  /// Also keep what its kernels find `worth_keeping`, and not only the smallest of that.
  bool selective = false;
  /// Whether backward never reaches it, as the plan's trace has found.
  bool forward_only = false;
  /// If set, the large ones among those inputs wait on the host.
  std::function<Offloaded(const Tensors&)> offload;
};

struct Network {
  NetworkSpec spec;
  std::vector<std::shared_ptr<WeightState>> weights;
  std::vector<std::shared_ptr<LinearSite>> linears, convolutions;
  std::vector<std::shared_ptr<BlockState>> blocks;
  std::vector<Joined> joined;
  AdapterPaths adapter_paths = AdapterPaths::by_form;
  std::vector<std::string> unused;  ///< the paths below which nothing is run
  TensorMap offset_sources;         ///< the tensors that its weights' offsets came from, by their keys in the file

  /// All that can take an adapter: the linear ones, and then the convolutions.
  std::vector<std::shared_ptr<LinearSite>> layers() const {
    std::vector all = linears;
    all.insert(all.end(), convolutions.begin(), convolutions.end());
    return all;
  }
};

struct ScopeState {
  std::shared_ptr<Network> network;
  std::string path;
  std::vector<std::shared_ptr<BlockState>> enclosing;
  bool unused = false;

  std::string path_of(const std::string& name) const { return path + (path.empty() || name.empty() ? "" : ".") + name; }

  Weight declare(WeightState weight) const {
    weight.is_buffer |= unused;
    const auto& state = network->weights.emplace_back(std::make_shared<WeightState>(std::move(weight)));
    for (const auto& block : enclosing) block->weights.push_back(state);
    return Weight(state);
  }
};

}  // namespace gesso
