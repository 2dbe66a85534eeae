#include "spiece_file.h"

#include <protozero/pbf_reader.hpp>

namespace gesso {
namespace {

using protozero::pbf_reader;
using protozero::pbf_wire_type;

// The field numbers of sentencepiece_model.proto.
enum Field : uint8_t { pieces = 1, normaliser = 3, piece_text = 1, piece_score = 2, normaliser_map = 2 };

/// The reader's getters only assert their wire type, so it is matched here.
bool is_at(const pbf_reader& message, Field field, pbf_wire_type type = pbf_wire_type::length_delimited) {
  return message.tag() == field && message.wire_type() == type;
}

ScoredPiece read_piece(pbf_reader message) {
  ScoredPiece piece{};
  while (message.next()) {
    if (is_at(message, piece_text)) {
      piece.text = message.get_string();
    } else if (is_at(message, piece_score, pbf_wire_type::fixed32)) {
      piece.score = message.get_float();
    } else {
      message.skip();
    }
  }
  return piece;
}

std::string read_character_map(pbf_reader message) {
  std::string map;
  while (message.next(normaliser_map, pbf_wire_type::length_delimited)) map = message.get_string();
  return map;
}

}  // namespace

std::optional<SpieceModel> parse_spiece(std::string_view bytes) {
  try {
    SpieceModel model;
    for (pbf_reader message(bytes.data(), bytes.size()); message.next();) {
      if (is_at(message, pieces)) {
        model.pieces.push_back(read_piece(message.get_message()));
      } else if (is_at(message, normaliser)) {
        model.character_map = read_character_map(message.get_message());
      } else {
        message.skip();
      }
    }
    return model;
  } catch (const protozero::exception&) {
    return std::nullopt;
  }
}

}  // namespace gesso
