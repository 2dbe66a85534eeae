#pragma once

namespace gesso {

/// What a device gets done in a second.
struct Speeds {
  double flops = 0, eight_bit_flops = 0, attention_flops = 0;
  double encoder_flops = 0;  ///< in the type of the VAE and the text encoders
  double memory_bytes = 0, bus_bytes = 0, disk_bytes = 0;
  double peer_bytes = 0;  ///< to another rank
  double blocks = 0;      ///< whose kernels the host can launch
};

}  // namespace gesso
