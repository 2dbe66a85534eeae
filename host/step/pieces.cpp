#include "step/pieces.h"

#include <gesso/error.h>

#include "files/safetensors.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

/// As a run, with a first axis even if it is a scalar.
Piece as_run(const Piece& piece) {
  const Tensor rows = piece.tensor.dim() == 0 ? piece.tensor.view(1) : piece.tensor;
  return {rows, piece.run.value_or(Piece::Run{.whole = rows.size(0)})};
}

Shape whole_shape(const Piece& run) {
  Shape shape = run.tensor.sizes().vec();
  shape[0] = run.run->whole;
  return shape;
}

std::multimap<std::string, Piece> open_pieces(const std::vector<fs::path>& files) {
  std::multimap<std::string, Piece> found;
  for (const fs::path& file : files) {
    const Safetensors saved(file);
    for (const auto& [name, tensor] : saved.tensors()) {
      Piece piece{tensor};
      if (const auto place = saved.metadata().find(name); place != saved.metadata().end()) {
        Piece::Run& run = piece.run.emplace();
        if (!(std::istringstream(place->second) >> run.first >> run.whole) || run.first < 0 || run.first > run.whole)
          fail(file.string(), " is damaged: it does not say where its piece of ", name, " belongs.");
      }
      found.emplace(name, as_run(piece));
    }
  }
  return found;
}

}  // namespace

std::string write_pieces(const fs::path& file, const Pieces& pieces) {
  TensorMap tensors;
  Metadata places;
  for (const auto& [name, piece] : pieces) {
    tensors[name] = piece.tensor;
    if (piece.run) places[name] = concat(piece.run->first, ' ', piece.run->whole);
  }
  return write_safetensors(file, lazily(tensors), places, Sources::checked);
}

void read_pieces(const std::vector<fs::path>& files, const Pieces& live, const std::vector<std::string>& passed_over) {
  const auto mismatch = [&](const auto&... what) {
    fail(files[0].string(), " does not fit this model and config: ", what...,
         ". Use the model and the optimizer's options that it was trained with, or pass --new.");
  };
  const std::multimap<std::string, Piece> saved = open_pieces(files);
  for (const auto& entry : saved) {
    const auto has_start = [&](const std::string& start) { return entry.first.starts_with(start); };
    if (!live.contains(entry.first) && std::ranges::none_of(passed_over, has_start))
      mismatch("it has ", entry.first, ", which this run has not");
  }
  for (const auto& [name, piece] : live) {
    const Piece wanted = as_run(piece);
    int64_t filled = 0;
    for (auto [entry, end] = saved.equal_range(name); entry != end; ++entry) {
      const Piece& stored = entry->second;
      const int64_t first = std::max(stored.run->first, wanted.run->first);
      const int64_t count =
          std::min(stored.run->first + stored.tensor.size(0), wanted.run->first + wanted.tensor.size(0)) - first;
      if (count <= 0 || whole_shape(stored) != whole_shape(wanted)) continue;
      copy_from_file(wanted.tensor.narrow(0, first - wanted.run->first, count),
                     stored.tensor.narrow(0, first - stored.run->first, count));
      filled += count;
    }
    if (filled != wanted.tensor.size(0))
      mismatch("it has no ", name, " of the shape ", at::IntArrayRef(whole_shape(wanted)));
    note_progress();
  }
}

}  // namespace gesso
