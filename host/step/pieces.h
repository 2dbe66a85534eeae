#pragma once

#include <gesso/tensor.h>

#include "files/paths.h"

/// Tensors that are saved in pieces by some ranks, and read in other pieces by others.
namespace gesso {

struct Piece {
  struct Run {
    int64_t first = 0, whole = 0;
  };

  Tensor tensor;
  std::optional<Run> run;  ///< if it is only some of a tensor's first axis
};

using Pieces = std::map<std::string, Piece>;

/// A rank's live tensors.
struct Snapshot {
  Pieces weights, optimizer;
};

/// A safetensors file, whose metadata gives "first whole" for each piece that is a run. Returns its digest.
std::string write_pieces(const fs::path& file, const Pieces& pieces);

/// Fills the pieces from whichever files have their rows. The files must hold the same tensors, and no others.
void read_pieces(const std::vector<fs::path>& files, const Pieces& live, const std::vector<std::string>& passed_over);

}  // namespace gesso
