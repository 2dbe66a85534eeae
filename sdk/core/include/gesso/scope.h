#pragma once

#include <gesso/block.h>
#include <gesso/weight.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>

namespace gesso {

struct ScopeState;

/// When a network is needed. The host loads it only for that phase.
enum class Role : uint8_t {
  denoiser,
  text_encoder,
  picture_encoder,
  picture_decoder,
  side_network,  ///< needed whenever the denoiser is; since SDK 1.1
};

/// Where a tensor lies in the original layout, which single files and kohya's adapters have. Tensors that share a
/// name there are stacked by rows, in the order in which they were declared.
struct Original {
  enum class Form : uint8_t {
    same,
    halves_swapped,  ///< the two halves of its rows change places
    transposed,
    convolution,  ///< a linear layer's matrix is stored as a 1x1 convolution
    flat,         ///< its rows are stored as one; since SDK 1.1
  };

  std::string name;
  Form form = Form::same;
};

/// Describes a set of weights that is loaded and freed as one. The host keeps it, and its functions, with the model.
struct NetworkSpec {
  Role role = Role::denoiser;
  /// Its folder in the model, which is also its prefix in diffusers' adapter files.
  std::string folder;
  /// Its prefix in kohya's adapter files, such as "lora_unet". Empty if it is never trained and takes no adapter.
  std::string adapter_prefix;
  /// The start of its declared names that diffusers' adapter files leave out.
  std::string omitted_in_adapters;
  /// Its prefix in an exported single file. Unset if it is not part of one.
  std::optional<std::string> single_file_prefix;
  /// From a tensor's name in the files to its declared or its original name, or to nothing if this network does not
  /// use it. Unset, names are taken as they are. A tensor that is neither known nor dropped here is an error.
  std::function<std::optional<std::string>(const std::string&)> known_name;
  /// From a tensor's declared name. Unset if the layouts are the same.
  std::function<Original(const std::string&)> original;
};

/// A handle to a place in a network's tree of names, where layers declare their weights. Declaring allocates nothing.
/// Use it only during `Family::open`.
class GESSO_API Scope {
 public:
  explicit Scope(std::shared_ptr<const ScopeState> state) : state_(std::move(state)) {}

  Scope operator/(const std::string& name) const;
  Scope operator/(int64_t index) const { return *this / std::to_string(index); }

  Weight weight(const std::string& name, const Shape& shape) const;
  /// A weight that is read from the files and never trained.
  Weight buffer(const std::string& name, const Shape& shape) const;

  /// This place, for layers that the files have and the model never runs. They are exported and may be named by an
  /// adapter's file, but are not trained, and may hold any values. Since SDK 1.1.
  Scope unused() const;

  /// Declares a block here, whose body is `Body(scope, args...)`. `class_name` is what FSDP's settings refer to.
  template <class Body, class... Args>
  Block block(const std::string& class_name, const Args&... args) const {
    return declare_block(class_name, [&](const Scope& inside) { return BlockBody(Body(inside, args...)); });
  }

 private:
  friend class Conv2d;
  friend class Embedding;
  friend class Linear;
  friend class Linears;

  Block declare_block(const std::string& class_name, const std::function<BlockBody(const Scope&)>& build) const;

  std::shared_ptr<const ScopeState> state_;
};

}  // namespace gesso
