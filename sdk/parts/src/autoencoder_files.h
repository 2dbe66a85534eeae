#pragma once

#include <gesso/parts/autoencoder.h>

/// How a VAE is stored: in diffusers' layout, old or new, or in the original one.
namespace gesso::parts {

ConfigFile locate_vae(const VaePart& part, ModelFiles& files, const Options& options);

/// The encoder's or the decoder's network. They share their files, so each passes over the other's tensors.
NetworkSpec vae_half(Role role, const VaePart& part, int64_t levels);

}  // namespace gesso::parts
