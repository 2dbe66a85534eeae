#include "data/cache.h"

#include <gesso/error.h>
#include <gesso/log.h>

#include "files/atomic_write.h"
#include "files/digest.h"
#include "files/safetensors.h"

namespace gesso {
namespace {

Metadata checksum(const std::string& key, const TensorMap& tensors) {
  Digest sum;
  sum.add(key);
  for (const auto& [name, tensor] : tensors)
    sum.add(concat(name, tensor.scalar_type(), tensor.sizes())).add(bytes_of(tensor));
  return {{"checksum", sum.hex()}};
}

}  // namespace

bool Cache::has(const std::string& key) const {
  if (!fs::exists(file(key))) return false;
  try {
    read(key);
    return true;
  } catch (const Error&) {
    log::warn("The cache entry " + file(key).string() + " is damaged, and will be made again.");
    return false;
  }
}

TensorMap Cache::read(const std::string& key) const {
  const Safetensors entry(file(key));
  if (entry.metadata() != checksum(key, entry.tensors())) {
    fail("The cache entry ", file(key).string(), " is damaged. Run the command again to remake it.");
  }
  return entry.tensors();
}

void Cache::write(const std::string& key, const TensorMap& tensors) const {
  TensorMap on_host;
  for (const auto& [name, tensor] : tensors) on_host[name] = tensor.cpu().contiguous();
  write_safetensors(file(key), lazily(on_host), checksum(key, on_host));
}

void Cache::seal(const fs::path& file) const {
  write_file(file.string() + ".digest", remembered_digest(file, folder_ / "digests"));
}

bool Cache::is_sealed(const fs::path& file) const {
  const fs::path seal = file.string() + ".digest";
  if (!fs::exists(file) || !fs::exists(seal)) return false;
  if (MappedFile(seal).bytes() == remembered_digest(file, folder_ / "digests")) return true;
  log::warn("The cache entry " + file.string() + " is damaged, and will be made again.");
  return false;
}

std::string Cache::identity(const std::string& config, const StoredTensors& weights) const {
  Digest sum;
  sum.add(config).add(weights.prefix);
  for (const fs::path& file : weights.files) sum.add(remembered_digest(file, folder_ / "digests"));
  return sum.hex();
}

}  // namespace gesso
