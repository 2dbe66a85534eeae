#include "kept.h"

#include <gesso/runtime/ample_memory.h>

#include <mutex>
#include <unordered_map>

namespace gesso {
namespace {

std::mutex mutex;
std::unordered_map<const c10::StorageImpl*, std::weak_ptr<Recipe>> by_storage;
thread_local int suppressed = 0;

}  // namespace

struct Recipe {
  explicit Recipe(const Tensor& output) : storage(output.storage().getWeakStorageImpl()), version(output._version()) {}
  Recipe(const Recipe&) = delete;
  Recipe& operator=(const Recipe&) = delete;

  ~Recipe() {
    const std::scoped_lock lock(mutex);
    by_storage.erase(storage._unsafe_get_target());
  }

  /// It does not keep the memory, but it keeps another storage from getting that address.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  int64_t version;
  std::vector<Kept> sources;
  std::function<Tensor(const Tensors&)> make;
  Tensor made;
};

std::shared_ptr<Recipe> offer_recipe(const Tensor& output, Remake remake) {
  if (!remake.make || suppressed > 0 || AmpleMemory::current() != nullptr) return nullptr;
  auto recipe = std::make_shared<Recipe>(output);
  recipe->make = std::move(remake.make);
  for (const Tensor& source : remake.sources) recipe->sources.emplace_back(source);
  const std::scoped_lock lock(mutex);
  by_storage[recipe->storage._unsafe_get_target()] = recipe;
  return recipe;
}

Kept::Kept(const Tensor& tensor) {
  if (!tensor.defined()) return;
  {
    const std::scoped_lock lock(mutex);
    const auto entry = by_storage.find(tensor.storage().unsafeGetStorageImpl());
    if (entry != by_storage.end()) recipe_ = entry->second.lock();
  }
  if (recipe_ && recipe_->version != tensor._version()) recipe_.reset();  // it has been changed in place
  if (!recipe_) {
    tensor_ = tensor.detach();
    return;
  }
  sizes_ = tensor.sizes().vec();
  strides_ = tensor.strides().vec();
  offset_ = tensor.storage_offset();
}

Tensor Kept::get(bool share) const {
  if (!recipe_) return tensor_;
  Tensor whole = recipe_->made;
  if (!whole.defined()) {
    Tensors sources;
    for (const Kept& source : recipe_->sources) sources.push_back(source.get(false));
    whole = recipe_->make(sources);
    if (share) recipe_->made = whole;
  }
  return whole.as_strided(sizes_, strides_, offset_);
}

NoRecipes::NoRecipes() { ++suppressed; }
NoRecipes::~NoRecipes() { --suppressed; }

}  // namespace gesso
