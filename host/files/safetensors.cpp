#include "files/safetensors.h"

#include <gesso/error.h>
#include <gesso/runtime/on_host.h>

#include <cstring>

#include "files/atomic_write.h"
#include "files/digest.h"
#include "report/watchdog.h"
#include "util/json.h"

namespace gesso {
namespace {

constexpr uint64_t largest_header = 100'000'000;  // the format's own limit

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

template <class... Parts>
[[noreturn]] void damaged(const fs::path& file, const Parts&... why) {
  fail(file.string(), " is ", why..., ". Download or copy it again.");
}

Tensor view(const fs::path& file, const MappedFile& mapped, size_t start, const std::string& name,
            const nlohmann::json& entry) {
  const auto type = types().find(entry.at("dtype"));
  if (type == types().end())
    fail(file.string(), ": ", name, " has the type ", entry["dtype"], ", which Gesso cannot read.");
  const Shape shape = entry.at("shape");
  const uint64_t begin = entry.at("data_offsets").at(0);
  const uint64_t end = entry.at("data_offsets").at(1);

  uint64_t bytes = at::elementSize(type->second);
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes))
      damaged(file, "damaged: ", name, " has an impossible shape");
  }
  if (end < begin || end - begin != bytes) damaged(file, "damaged: the bytes of ", name, " do not match its shape");
  if (end > mapped.bytes().size() - start) {
    damaged(file, "truncated: it has ", mapped.bytes().size(), " bytes, but ", name, " ends at byte ", start + end);
  }
  return at::from_blob(
      const_cast<char*>(mapped.bytes().data()) + start + begin, shape, [mapped](void*) {}, type->second);
}

}  // namespace

Safetensors::Safetensors(const fs::path& file) {
  const MappedFile mapped(file);
  const std::string_view bytes = mapped.bytes();
  if (bytes.starts_with("version https://git-lfs")) {
    fail(file.string(), " is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.");
  }
  if (bytes.starts_with("GGUF"))
    fail(file.string(), " is a GGUF file, which Gesso does not read. Use the model's .safetensors file.");
  if (bytes.starts_with("PK\x03\x04") || (bytes.starts_with("\x80\x02") && bytes.find('{') != sizeof(uint64_t))) {
    fail(file.string(),
         " is a pickle, which can run code when it is read, so Gesso does not read it. Use the model's .safetensors "
         "file.");
  }
  uint64_t header_size = 0;
  if (bytes.size() <= sizeof header_size) damaged(file, "truncated: it has ", bytes.size(), " bytes");
  std::memcpy(&header_size, bytes.data(), sizeof header_size);
  if (header_size > largest_header || bytes[sizeof header_size] != '{') damaged(file, "not a safetensors file");
  const size_t start = sizeof header_size + header_size;
  if (start > bytes.size())
    damaged(file, "truncated: it has ", bytes.size(), " bytes, but its header alone takes ", start);

  try {
    const auto header = nlohmann::json::parse(bytes.substr(sizeof header_size, header_size));
    for (const auto& [name, entry] : header.items()) {
      if (name != "__metadata__") {
        tensors_[name] = view(file, mapped, start, name, entry);
      } else if (!entry.is_null()) {
        metadata_ = entry;
      }
    }
  } catch (const Json::exception& error) {
    damaged(file, "damaged: its header does not parse (", error.what(), ")");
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

void write_safetensors(const fs::path& file, const LazyTensors& tensors, const Metadata& metadata) {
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

  write_file(file, [&](const Descriptor& output) {
    Digest written;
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
    if (digest_file(output.path()) != written.hex() || Safetensors(output.path()).tensors().size() != tensors.size()) {
      fail(file.string(), " does not read back as it was written. Check that disk.");
    }
  });
}

}  // namespace gesso
