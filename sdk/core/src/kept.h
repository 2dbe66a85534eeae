#pragma once

#include <gesso/autograd.h>

#include <memory>

namespace gesso {

struct Recipe;

/// Announces how `output` can be made again, for as long as the result lives.
std::shared_ptr<Recipe> offer_recipe(const Tensor& output, Remake remake);

/// A tensor that backward needs: the recipe for its storage if there is one, or else the tensor.
class Kept {
 public:
  explicit Kept(const Tensor& tensor);

  bool is_recipe() const { return recipe_ != nullptr; }
  /// With `share`, what is made stays for the recipe's other users.
  Tensor get(bool share = true) const;

 private:
  Tensor tensor_;
  std::shared_ptr<Recipe> recipe_;
  Shape sizes_, strides_;
  int64_t offset_ = 0;
};

/// While it lives, this thread offers no recipes. A block that is being recomputed frees its tensors at once anyway.
struct NoRecipes {
  NoRecipes();
  ~NoRecipes();
  NoRecipes(const NoRecipes&) = delete;
  NoRecipes& operator=(const NoRecipes&) = delete;
};

}  // namespace gesso
