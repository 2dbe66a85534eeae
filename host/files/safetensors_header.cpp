#include "files/safetensors_header.h"

#include <gesso/error.h>

#include <cstring>

#include "util/json.h"

namespace gesso {
namespace {

constexpr size_t most_axes = 64;

template <class... Parts>
[[noreturn]] void damaged(const std::string& file, const Parts&... why) {
  fail(file, " is ", why..., ". Download or copy it again.");
}

void refuse_other_formats(std::string_view bytes, const std::string& file) {
  if (bytes.starts_with("version https://git-lfs"))
    fail(file, " is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.");
  if (bytes.starts_with("GGUF"))
    fail(file, " is a GGUF file, which can hold a model or one of its parts, but not this. Use a .safetensors file.");
  if (bytes.starts_with("PK\x03\x04") || (bytes.starts_with("\x80\x02") && bytes.find('{') != sizeof(uint64_t))) {
    fail(file, " is a pickle, which can run code when it is read, so Gesso does not read it. ",
         "Use the model's .safetensors file.");
  }
}

SafetensorsHeader::Entry parse_entry(const nlohmann::json& json, std::string_view bytes, size_t start,
                                     const std::string& name, const std::string& file) {
  static const std::map<std::string, int64_t> widths{{"F64", 8}, {"F32", 4},  {"F16", 2},     {"BF16", 2},
                                                     {"I64", 8}, {"I32", 4},  {"I16", 2},     {"I8", 1},
                                                     {"U8", 1},  {"BOOL", 1}, {"F8_E4M3", 1}, {"F8_E5M2", 1}};
  const auto count = [&](const nlohmann::json& value) -> int64_t {
    if (!value.is_number_unsigned() || value.get<int64_t>() < 0)
      damaged(file, "damaged: ", name, " has an impossible shape");
    return value;
  };
  SafetensorsHeader::Entry entry{.type = json.at("dtype")};
  if (!widths.contains(entry.type))
    fail(file, ": ", name, " has the type ", json["dtype"], ", which Gesso cannot read",
         entry.type == "F8_E8M0" ? ", as the scales of mxfp8 have" : "", ". Use another file of this model.");

  // Strides leave out the empty axes, so their product must fit too.
  int64_t size = widths.at(entry.type);
  for (const auto& side : json.at("shape").get_ref<const nlohmann::json::array_t&>()) {
    if (__builtin_mul_overflow(size, std::max<int64_t>(1, entry.shape.emplace_back(count(side))), &size) ||
        entry.shape.size() > most_axes)
      damaged(file, "damaged: ", name, " has an impossible shape");
  }
  if (std::ranges::count(entry.shape, 0) > 0) size = 0;
  const int64_t begin = count(json.at("data_offsets").at(0));
  const int64_t end = count(json.at("data_offsets").at(1));
  if (end - begin != size) damaged(file, "damaged: the bytes of ", name, " do not match its shape");
  if (end > std::ssize(bytes.substr(start)))
    damaged(file, "truncated: it has ", bytes.size(), " bytes, but ", name, " ends at byte ", start + end);
  entry.bytes = bytes.substr(start + begin, size);
  return entry;
}

}  // namespace

SafetensorsHeader parse_safetensors(std::string_view file_bytes, const std::string& name) {
  refuse_other_formats(file_bytes, name);
  uint64_t length = 0;
  if (file_bytes.size() <= sizeof length) damaged(name, "truncated: it has ", file_bytes.size(), " bytes");
  std::memcpy(&length, file_bytes.data(), sizeof length);
  if (file_bytes[sizeof length] != '{') damaged(name, "not a safetensors file");
  if (length > largest_json) damaged(name, "not a safetensors file: its header would be larger than 100 MB");
  const size_t start = sizeof length + length;
  if (start > file_bytes.size())
    damaged(name, "truncated: it has ", file_bytes.size(), " bytes, but its header alone takes ", start);

  SafetensorsHeader header;
  try {
    const auto json = parse_json<nlohmann::json>(file_bytes.substr(sizeof length, length), name);
    for (const auto& [tensor, entry] : json.items()) {
      if (tensor != "__metadata__") {
        header.entries[tensor] = parse_entry(entry, file_bytes, start, tensor, name);
      } else if (!entry.is_null()) {
        header.metadata = entry;
      }
    }
  } catch (const Json::exception& error) {
    damaged(name, "damaged: its header does not parse (", error.what(), ")");
  }
  return header;
}

}  // namespace gesso
