#include "files/safetensors.h"

#include <gesso/error.h>
#include <gesso/runtime/on_host.h>

#include "files/atomic_write.h"
#include "files/changes.h"
#include "files/digest.h"
#include "util/json.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

const std::map<std::string, at::ScalarType>& types() {
  static const std::map<std::string, at::ScalarType> by_name{{"F64", at::kDouble},
                                                             {"F32", at::kFloat},
                                                             {"F16", at::kHalf},
                                                             {"BF16", at::kBFloat16},
                                                             {"I64", at::kLong},
                                                             {"I32", at::kInt},
                                                             {"I16", at::kShort},
                                                             {"I8", at::kChar},
                                                             {"U8", at::kByte},
                                                             {"BOOL", at::kBool},
                                                             {"F8_E4M3", at::kFloat8_e4m3fn},
                                                             {"F8_E5M2", at::kFloat8_e5m2}};
  return by_name;
}

const std::string& type_name(at::ScalarType type) {
  for (const auto& [name, known] : types()) {
    if (known == type) return name;
  }
  fail("A safetensors file cannot hold ", type, " tensors.");
}

}  // namespace

Safetensors::Safetensors(const fs::path& file) {
  const MappedFile mapped(file);
  SafetensorsHeader header = parse_safetensors(mapped.bytes(), file);
  metadata_ = std::move(header.metadata);
  for (const auto& [name, entry] : header.entries) {
    tensors_[name] =
        at::from_blob(const_cast<char*>(entry.bytes.data()), entry.shape, [mapped](void*) {}, types().at(entry.type));
  }
}

std::string_view bytes_of(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

void copy_from_file(const Tensor& destination, const Tensor& view) {
  destination.detach().copy_(view);
  MappedFile::release(bytes_of(view));
}

LazyTensors lazily(const TensorMap& tensors, std::optional<at::ScalarType> type) {
  LazyTensors lazy;
  for (const auto& entry : tensors) {
    const Tensor& tensor = entry.second;
    lazy[entry.first] = {.shape = tensor.sizes().vec(),
                         .type = type && tensor.dim() > 0 ? *type : tensor.scalar_type(),
                         .make = [tensor] { return tensor.detach(); }};
  }
  return lazy;
}

std::string write_safetensors(const fs::path& file, const LazyTensors& tensors, const Metadata& metadata,
                              Sources sources) {
  // Wider types come first, so that every tensor is aligned.
  std::vector<std::pair<std::string, LazyTensor>> ordered(tensors.begin(), tensors.end());
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const auto& entry) { return at::elementSize(entry.second.type); });

  auto header = nlohmann::json::object();
  if (!metadata.empty()) header["__metadata__"] = metadata;
  size_t offset = 0;
  for (const auto& [name, tensor] : ordered) {
    const size_t end = offset + c10::multiply_integers(tensor.shape) * at::elementSize(tensor.type);
    header[name] = {{"dtype", type_name(tensor.type)}, {"shape", tensor.shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump(-1, ' ', false, Json::error_handler_t::replace);
  text.resize((text.size() + 7) / 8 * 8, ' ');

  Digest written;
  write_file(file, [&](const Descriptor& output) {
    written = {};
    const auto write = [&](std::string_view bytes) {
      output.write(bytes);
      written.add(bytes);
    };
    const uint64_t header_size = text.size();
    write({reinterpret_cast<const char*>(&header_size), sizeof header_size});
    write(text);
    for (const auto& [name, tensor] : ordered) {
      const OnHost host;
      write(bytes_of(tensor.make().to(at::kCPU, tensor.type).contiguous()));
      note_progress();
    }
    if (sources == Sources::to_check) require_intact_mappings();
    if (digest_file(output.path()) != written.hex() || Safetensors(output.path()).tensors().size() != tensors.size()) {
      fail(file.string(), " does not read back as it was written. Check that disk.");
    }
  });
  return written.hex();
}

}  // namespace gesso
