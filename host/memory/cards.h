#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace gesso {

/// A row of share/cards.toml. Rates are the maker's peaks, for a second.
struct Card {
  std::string name;                  ///< as `--gpu` takes it
  std::string title;                 ///< as people write it
  std::vector<std::string> aliases;  ///< other names, the driver's among them
  int capability = 0;
  int64_t vram = 0;  ///< what the driver offers
  double fp32_flops = 0, half_flops = 0, int8_flops = 0;
  double memory_bytes = 0, bus_bytes = 0;
  double peer_bytes = 0;  ///< to another card, one way
  double reach = 0;       ///< the share of `half_flops` that a large product gets
};

const std::vector<Card>& cards();

/// Case, spaces and words such as "NVIDIA" do not matter. Null if there is none.
const Card* find_card(const std::string& name);
/// The same, with an `Error` in place of null.
const Card& card_named(const std::string& name);

}  // namespace gesso
