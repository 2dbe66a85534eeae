#pragma once

#include "unigram.h"

namespace gesso {

struct SpieceModel {
  std::vector<ScoredPiece> pieces;
  std::string character_map;
};

/// Reads those two fields of a spiece.model, which is a protocol buffer. Gives nothing if it is damaged.
std::optional<SpieceModel> parse_spiece(std::string_view bytes);

}  // namespace gesso
