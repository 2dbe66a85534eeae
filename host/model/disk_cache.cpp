#include "model/disk_cache.h"

#include <gesso/error.h>
#include <gesso/log.h>

#include <regex>

#include "files/atomic_write.h"
#include "files/digest.h"
#include "files/safetensors.h"
#include "model/opened_model.h"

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

bool DiskCache::has_whole(const std::string& key) const {
  if (!has(key)) return false;
  try {
    read(key);
    return true;
  } catch (const Error&) {
    log::warn("The cache entry " + file(key).string() + " is damaged, and will be made again.");
    return false;
  }
}

TensorMap DiskCache::read(const std::string& key) const {
  const Safetensors entry(file(key));
  if (entry.metadata() != checksum(key, entry.tensors())) fail("The cache entry ", file(key).string(), " is damaged.");
  return entry.tensors();
}

void DiskCache::write(const std::string& key, const TensorMap& tensors) const {
  TensorMap on_host;
  for (const auto& [name, tensor] : tensors) on_host[name] = tensor.cpu().contiguous();
  write_safetensors(file(key), lazily(on_host), checksum(key, on_host));
}

void DiskCache::seal(const fs::path& file) const {
  write_file(file.string() + ".digest", remembered_digest(file, folder_ / "digests"));
}

bool DiskCache::is_sealed(const fs::path& file) const {
  const fs::path seal = file.string() + ".digest";
  if (!fs::exists(file) || !fs::exists(seal)) return false;
  if (MappedFile(seal).bytes() == remembered_digest(file, folder_ / "digests")) return true;
  log::warn("The cache entry " + file.string() + " is damaged, and will be made again.");
  return false;
}

DiskCache::Pruned DiskCache::keep_only(const std::set<std::string>& digests) const {
  const std::regex entry_name(R"(([0-9a-f]{32})(-[a-z0-9]+)?\.safetensors(\.digest)?)");
  const auto abandoned = fs::file_time_type::clock::now() - std::chrono::hours(1);  // another run may be writing
  Pruned pruned;
  std::error_code gone;
  for (const fs::path& group : fs::directory_iterator(folder_, gone)) {
    for (const fs::path& entry : std::vector<fs::path>(fs::directory_iterator(group, gone), {})) {
      const std::string name = entry.filename();
      std::smatch match;
      const bool unwanted = std::regex_match(name, match, entry_name)
                                ? file(match[1]).parent_path() == group && !digests.contains(match[1])
                                : is_partial(entry) && fs::last_write_time(entry, gone) < abandoned;
      const auto bytes = unwanted ? fs::file_size(entry, gone) : 0;
      if (!unwanted || gone || !fs::remove(entry, gone)) continue;
      ++pruned.files;
      pruned.bytes += static_cast<int64_t>(bytes);
    }
  }
  return pruned;
}

std::string DiskCache::identity(const OpenedModel& opened, const Network& network) const {
  const StoredTensors weights = opened.source().weights(network.spec);
  Digest sum;
  sum.add(opened.source().configs()[network.spec.folder + "/config.json"]).add(weights.prefix);
  for (const fs::path& file : weights.files) sum.add(remembered_digest(file, folder_ / "digests"));
  return sum.hex();
}

}  // namespace gesso
