#pragma once

#include <gesso/family_extensions.h>
#include <gesso/image_inputs.h>

/// Texts of their own lengths, from encoders that are `Unpadded`. Those of other encoders pass through unchanged.
namespace gesso {

inline const Unpadded* as_unpadded(const TextEncoder& encoder) {
  return static_cast<const Unpadded*>(encoder.extension(Unpadded::name));
}

inline const SeesImages* as_seeing(const TextEncoder& encoder) {
  return static_cast<const SeesImages*>(encoder.extension(SeesImages::name));
}

/// For a name in a conditioning.
inline bool is_output_of(const std::string& folder, const std::string& name) { return name.starts_with(folder + "."); }

/// Each text's outputs, with a batch of one, as they are cached. With `pixels` for it to see, there is one text.
std::vector<TensorMap> encode_texts(const TextEncoder& encoder, const std::vector<Tokens>& texts, at::Device device,
                                    const Tensors& pixels = {});

/// One text's outputs, as the denoiser gets them.
TensorMap with_rows_filled(const TextEncoder& encoder, TensorMap outputs);

/// Brings the texts of a micro-batch to one length. `parts` has each image's tensor under each name.
void pad_to_longest(const TextEncoder& encoder, std::map<std::string, Tensors>& parts);

}  // namespace gesso
