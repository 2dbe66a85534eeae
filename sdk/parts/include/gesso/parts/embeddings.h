#pragma once

#include <gesso/layers.h>
#include <gesso/model_files.h>

namespace gesso::parts {

/// [B] to [B, features]: cosines, then sines, with periods up to 10000. Always in fp32: bf16 would merge timesteps
/// and turn a distilled guidance of 3.5 into 3.504.
Tensor sinusoids(const Tensor& values, int64_t features);

/// Two linear layers, linear_1 and linear_2, with a SiLU between them. The function holds their handles.
std::function<Tensor(const Tensor&)> embedder(const Scope& scope, int64_t in, int64_t width, Bias bias = Bias::yes);

/// The table that `ops::norm_rope` takes. Each axis has positions [T] and turns its own run of `features`.
/// Since SDK 1.1 they may all be [B, T].
Tensor rotation_table(const Tensors& positions, const Shape& features, double base);

// Since SDK 1.1.

/// The same table for `ops::turn_halves`.
Tensor halves_table(const Tensors& positions, const Shape& features, double base);

/// For patches [B, features, rows, columns]: each one's row and its column, [rows * columns] in fp64.
std::array<Tensor, 2> patch_positions(const Tensor& patches);

/// The runs of a head's features under `key`, one for each of so many axes.
Shape rotation_axes(const ConfigFile& config, const std::string& key, const Shape& fallback, int64_t head_width);

}  // namespace gesso::parts
