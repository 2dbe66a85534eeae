#include "files/gguf_header.h"

#include <gesso/error.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <optional>

namespace gesso {
namespace {

using Sides = std::vector<int64_t>;

constexpr uint64_t most_entries = 100'000, most_gguf_axes = 8, most_tokens = 1 << 22;
constexpr size_t largest_header = 100'000'000;
constexpr std::string_view shape_key = "comfy.gguf.orig_shape.";

enum class Kind : uint8_t { u8, i8, u16, i16, u32, i32, f32, boolean, text, array, u64, i64, f64 };

/// Those without sizes are known only by name.
const std::map<uint32_t, GgufType>& types() {
  static const std::map<uint32_t, GgufType> by_number{{0, {"F32", 1, 4}},
                                                      {1, {"F16", 1, 2}},
                                                      {30, {"BF16", 1, 2}},
                                                      {24, {"I8", 1, 1}},
                                                      {26, {"I32", 1, 4}},
                                                      {27, {"I64", 1, 8}},
                                                      {2, {"Q4_0", 32, 18}},
                                                      {3, {"Q4_1", 32, 20}},
                                                      {6, {"Q5_0", 32, 22}},
                                                      {7, {"Q5_1", 32, 24}},
                                                      {8, {"Q8_0", 32, 34}},
                                                      {10, {"Q2_K", 256, 84}},
                                                      {11, {"Q3_K", 256, 110}},
                                                      {12, {"Q4_K", 256, 144}},
                                                      {13, {"Q5_K", 256, 176}},
                                                      {14, {"Q6_K", 256, 210}},
                                                      {9, {"Q8_1"}},
                                                      {15, {"Q8_K"}},
                                                      {16, {"IQ2_XXS"}},
                                                      {17, {"IQ2_XS"}},
                                                      {18, {"IQ3_XXS"}},
                                                      {19, {"IQ1_S"}},
                                                      {20, {"IQ4_NL"}},
                                                      {21, {"IQ3_S"}},
                                                      {22, {"IQ2_S"}},
                                                      {23, {"IQ4_XS"}},
                                                      {25, {"I16"}},
                                                      {28, {"F64"}},
                                                      {29, {"IQ1_M"}},
                                                      {34, {"TQ1_0"}},
                                                      {35, {"TQ2_0"}},
                                                      {39, {"MXFP4"}},
                                                      {40, {"NVFP4"}},
                                                      {41, {"Q1_0"}}};
  return by_number;
}

class Parser {
 public:
  Parser(std::string_view bytes, std::string name) : bytes_(bytes), name_(std::move(name)) {}

  GgufHeader parse() && {
    take(4);
    if (const auto version = number<uint32_t>(); version != 2 && version != 3)
      fail(name_, " is GGUF of version ", version, ", and Gesso reads 2 and 3, little-endian. Use a newer file.");
    const uint64_t tensors = count(number<uint64_t>(), most_entries);
    for (uint64_t keys = count(number<uint64_t>(), most_entries); keys > 0; --keys) read_key();
    std::vector<Listed> listed;
    while (listed.size() < tensors) listed.push_back(read_tensor());

    const auto stated = header_.integers.find("general.alignment");
    const uint64_t alignment = stated == header_.integers.end() ? 32 : count(stated->second, 1 << 30);
    if (!std::has_single_bit(alignment)) damaged("its alignment is ", alignment);
    const uint64_t start = (at_ + alignment - 1) / alignment * alignment;
    for (const Listed& tensor : listed) add(tensor, start);
    return std::move(header_);
  }

 private:
  struct Listed {
    std::string name;
    Sides shape;
    uint32_t type = 0;
    uint64_t offset = 0;
  };

  [[noreturn]] void damaged(const auto&... why) const {
    fail(name_, " is damaged: ", why..., ". Download or copy it again.");
  }

  [[noreturn]] void truncated(std::string_view what) const {
    fail(name_, " is truncated: it has ", bytes_.size(), " bytes, and ends within ", what,
         ". Download or copy it again.");
  }

  uint64_t count(uint64_t value, uint64_t most) const {
    if (value > most) damaged("its header has the count ", value, " where ", most, " is the most");
    return value;
  }

  std::string_view take(uint64_t size) {
    if (size > bytes_.size() - at_) truncated("its header");
    if (at_ + size > largest_header) damaged("its header would be larger than 100 MB");
    at_ += size;
    return bytes_.substr(at_ - size, size);
  }

  template <class Number>
  Number number() {
    Number value{};
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::string_view text() { return take(number<uint64_t>()); }
  Kind kind() { return static_cast<Kind>(count(number<uint32_t>(), static_cast<uint64_t>(Kind::f64))); }

  /// Passes over a value that is no integer.
  std::optional<int64_t> integer(Kind of) {
    switch (of) {
      case Kind::u8: return number<uint8_t>();
      case Kind::i8: return number<int8_t>();
      case Kind::u16: return number<uint16_t>();
      case Kind::i16: return number<int16_t>();
      case Kind::u32: return number<uint32_t>();
      case Kind::i32: return number<int32_t>();
      case Kind::u64:
      case Kind::i64: return number<int64_t>();
      case Kind::boolean: take(1); break;
      case Kind::f32: take(4); break;
      case Kind::f64: take(8); break;
      case Kind::text: text(); break;
      case Kind::array: damaged("it has an array within an array");
    }
    return std::nullopt;
  }

  void read_key() {
    const std::string key(text());
    const Kind of = kind();
    if (of == Kind::text) {
      header_.texts[key] = text();
    } else if (of != Kind::array) {
      if (const auto value = integer(of)) header_.integers[key] = *value;
    } else {
      read_array(key);
    }
  }

  void read_array(const std::string& key) {
    const Kind inner = kind();
    const auto each = [this](uint64_t most, const auto& read) {
      for (uint64_t left = count(number<uint64_t>(), most); left > 0; --left) read();
    };
    if (key.starts_with(shape_key)) {
      each(most_gguf_axes, [&] { shapes_[key.substr(shape_key.size())].push_back(integer(inner).value_or(0)); });
    } else if (key == "tokenizer.ggml.tokens" && inner == Kind::text) {
      each(most_tokens, [&] { header_.tokens.push_back(text()); });
    } else if (key == "tokenizer.ggml.token_type") {
      each(most_tokens, [&] { header_.token_types.push_back(integer(inner).value_or(0)); });
    } else {
      each(largest_header, [&] { integer(inner); });
    }
  }

  Listed read_tensor() {
    Listed tensor{.name = std::string(text())};
    for (uint64_t axes = count(number<uint32_t>(), most_gguf_axes); axes > 0; --axes)
      tensor.shape.insert(tensor.shape.begin(), number<int64_t>());
    tensor.type = number<uint32_t>();
    tensor.offset = number<uint64_t>();
    return tensor;
  }

  int64_t values_in(const Sides& shape, const std::string& tensor) const {
    constexpr int64_t most = int64_t{1} << 48;
    int64_t values = 1;
    for (const int64_t side : shape) {
      if (side < 0 || std::max<int64_t>(side, 1) > most / values) damaged(tensor, " has an impossible shape");
      values *= std::max<int64_t>(side, 1);
    }
    return std::ranges::count(shape, 0) > 0 ? 0 : values;
  }

  void add(const Listed& tensor, uint64_t start) {
    const auto known = types().find(tensor.type);
    if (known == types().end() || known->second.block_values == 0) {
      fail(name_, " has ", tensor.name, " as ",
           known == types().end() ? concat("type ", tensor.type) : std::string(known->second.name),
           ", which Gesso does not read. Use a Q8_0, Q5 or Q4 file, or a K type from Q2_K to Q6_K.");
    }
    const GgufType& type = known->second;
    const Sides& shape = shapes_.contains(tensor.name) ? shapes_.at(tensor.name) : tensor.shape;
    const int64_t values = values_in(tensor.shape, tensor.name);
    if (values % type.block_values != 0 || values != values_in(shape, tensor.name))
      damaged("the blocks of ", tensor.name, " do not match its shape");
    const uint64_t size = values / type.block_values * type.block_bytes;
    const uint64_t room = bytes_.size() - std::min<uint64_t>(start, bytes_.size());
    if (size > 0 && (tensor.offset > room || size > room - tensor.offset)) truncated(tensor.name);
    const GgufHeader::Entry entry{
        .type = type, .shape = shape, .bytes = size > 0 ? bytes_.substr(start + tensor.offset, size) : ""};
    if (!header_.entries.emplace(tensor.name, entry).second) damaged("it has ", tensor.name, " twice");
  }

  std::string_view bytes_;
  std::string name_;
  uint64_t at_ = 0;
  GgufHeader header_;
  std::map<std::string, Sides> shapes_;
};

}  // namespace

GgufHeader parse_gguf(std::string_view file_bytes, const std::string& name) { return Parser(file_bytes, name).parse(); }

}  // namespace gesso
