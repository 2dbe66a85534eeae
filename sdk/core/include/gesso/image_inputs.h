#pragma once

#include <gesso/error.h>
#include <gesso/model.h>

/// Models that take images beside the text. Since SDK 1.1.
namespace gesso {

struct Extent {
  int64_t width = 0, height = 0;
};

/// Of a `Model`. The host reads, crops, encodes and caches the images, and adds them to the conditioning, of a
/// negative prompt too. Latents are the mean that `Model::encode` gives, in fp32.
struct ImageInputs {
  static constexpr std::string_view name = "gesso.image-inputs/1";

  enum class Use : uint8_t {
    reference,        ///< latents of their own sizes
    source,           ///< the latents of one image that is aligned with the target; training may zero them
    control_latents,  ///< the same, never zeroed
    control_pixels,   ///< that image's pixels, from -1 to 1
    /// The latents of the target with grey where it is painted anew, and `inpainting_mask`. In training they are a
    /// draw.
    inpainting,
  };

  Use use = Use::reference;
  int64_t least = 1, most = 1;
  /// For references in samples: the size that an image is scaled to cover, and is cropped to.
  std::function<Extent(Extent image, Extent output)> reference_size;
};

/// [B, 1, height, width] in pixels: 1 where the model paints, and otherwise 0.
inline const std::string inpainting_mask = "image.mask";
/// For samplers alone, where the first image comes as latents: their `Posterior::deviation`.
inline const std::string image_deviation = "image.deviation";

inline std::string image_name(size_t index) { return concat("image.", index); }

/// In their order. There may be none if `ImageInputs::least` is 0.
inline Tensors images_in(const Conditioning& given) {
  Tensors all;
  while (given.contains(image_name(all.size()))) all.push_back(given.at(image_name(all.size())));
  return all;
}

/// Among a family's options: true if the run has input images and trains all of the denoiser's weights. A model that
/// takes none may then grow an input for them; see `Conv2d::widened`.
inline const std::string may_grow_inputs = "gesso.may_grow_inputs";

/// Of an `Unpadded` text encoder that sees the references too. The host uses these for a text that has any.
class GESSO_API SeesImages {
 public:
  static constexpr std::string_view name = "gesso.sees-images/1";
  virtual ~SeesImages() = default;

  /// With ids in the images' places. `Unpadded::rows` takes the result.
  virtual Tokens tokenize_with(const std::string& text, const std::vector<Extent>& images) const = 0;
  /// What such images add to `Unpadded::most_ids` and to the rows, at the most. It must not need the tokenizer's files.
  virtual int64_t added_ids(const std::vector<Extent>& images) const = 0;
  /// `ids` is [1, T]. The pixels are those that the VAE gets, each [1, 3, height, width]. No value may be read.
  virtual TensorMap encode_with(const Tensor& ids, const Tensors& pixels) const = 0;
};

}  // namespace gesso
