#include "spiece_file.h"

#include <cstring>

namespace gesso {
namespace {

struct Damaged : std::exception {};

uint64_t take_varint(std::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(bytes.front());
    bytes.remove_prefix(1);
    value |= static_cast<uint64_t>(byte & 0x7f) << shift;
    if (byte < 0x80) return value;
  }
  throw Damaged();
}

/// The contents of each field with that number. Varint fields are skipped.
std::vector<std::string_view> fields(std::string_view message, uint64_t number) {
  enum WireType : uint8_t { varint = 0, fixed64 = 1, sized = 2, fixed32 = 5 };
  std::vector<std::string_view> found;
  while (!message.empty()) {
    const uint64_t tag = take_varint(message);
    uint64_t size = 0;
    switch (tag & 7) {
      case varint: take_varint(message); continue;
      case fixed64: size = 8; break;
      case fixed32: size = 4; break;
      case sized: size = take_varint(message); break;
      default: throw Damaged();
    }
    if (size > message.size()) throw Damaged();
    if (tag >> 3 == number) found.push_back(message.substr(0, size));
    message.remove_prefix(size);
  }
  return found;
}

std::string_view field(std::string_view message, uint64_t number) {
  const auto all = fields(message, number);
  return all.empty() ? std::string_view() : all.back();
}

}  // namespace

std::optional<SpieceModel> parse_spiece(std::string_view bytes) {
  // The field numbers of sentencepiece_model.proto.
  enum Field : uint8_t { pieces = 1, normaliser = 3, piece_text = 1, piece_score = 2, normaliser_map = 2 };
  try {
    SpieceModel model{.character_map = std::string(field(field(bytes, normaliser), normaliser_map))};
    for (const std::string_view piece : fields(bytes, pieces)) {
      float score = 0;
      const std::string_view stored = field(piece, piece_score);
      if (stored.size() == sizeof score) std::memcpy(&score, stored.data(), sizeof score);
      model.pieces.push_back({.text = std::string(field(piece, piece_text)), .score = score});
    }
    return model;
  } catch (const Damaged&) {
    return std::nullopt;
  }
}

}  // namespace gesso
