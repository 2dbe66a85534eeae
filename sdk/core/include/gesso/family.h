#pragma once

#include <gesso/component.h>
#include <gesso/model.h>
#include <gesso/model_files.h>

#include <memory>

namespace gesso {

/// A block class that FSDP must leave whole on every rank.
struct Exclusion {
  std::string class_name;
  std::string reason;
};

/// Collects the networks of a model. It is valid only during `Family::open`.
class GESSO_API Networks {
 public:
  virtual ~Networks() = default;
  /// The root scope of a new network.
  virtual Scope add(NetworkSpec spec) = 0;
};

/// The contents of text files, by their names in a diffusers folder.
using TextFiles = std::map<std::string, std::string>;

/// A kind of model.
class GESSO_API Family : public Component {
 public:
  /// The block classes that FSDP shards as units. A forward pass must use such blocks once each, in their declared
  /// order.
  virtual std::vector<std::string> wrap_classes() const = 0;
  virtual std::vector<Exclusion> exclusions() const = 0;

  /// It may throw an `Error` that names a relative of the family which it does not support.
  virtual bool recognises(const ModelFiles& files) const = 0;

  /// Declares the model from its config files, or from the shapes in a single file. `options` has this family's
  /// options, and "max_tokens", which is an integer where the user chose one. The host owns the result.
  virtual std::unique_ptr<Model> open(ModelFiles& files, const Options& options, Networks& networks) const = 0;

  /// The configs and tokenizers of a tiny model with every class of block, for `gesso check-plugin`. That makes up the
  /// weights, asks for 16 tokens, and trains on images of up to eight times `ModelInfo::size_multiple` a side.
  virtual TextFiles miniature() const = 0;
};

}  // namespace gesso
