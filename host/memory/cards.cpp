#include "memory/cards.h"

#include <gesso/error.h>

#include <algorithm>
#include <cmath>

#include "config/document.h"
#include "util/embedded.h"
#include "util/text.h"

namespace gesso {
namespace {

/// "NVIDIA GeForce RTX 4060 Ti" and "4060-ti" both give "4060ti".
std::string plain(const std::string& name) {
  std::string text = ascii_lowercase(name);
  std::erase_if(text, [](char one) { return (one < 'a' || one > 'z') && (one < '0' || one > '9'); });
  for (const std::string_view word : {"nvidia", "geforce", "tesla", "rtx", "generation", "blackwell", "edition"}) {
    if (const size_t at = text.find(word); at != std::string::npos) text.erase(at, word.size());
  }
  return text;
}

/// The driver keeps a little, and ECC in GDDR memory a sixteenth.
int64_t offered_bytes(double gibibytes, bool ecc) {
  return std::llround((0.99 * gibibytes * (ecc ? 15.0 / 16 : 1) - 0.25) * (1 << 30));
}

Card card_of(const std::string& name, const Json& row) {
  const auto in = [&](double unit, const char* key) { return unit * row.at(key).get<double>(); };
  return {.name = name,
          .title = row.at("title"),
          .aliases = row.value("aliases", std::vector<std::string>()),
          .capability = row.at("capability"),
          .vram = offered_bytes(row.at("vram"), row.value("ecc", false)),
          .fp32_flops = in(1e12, "fp32"),
          .half_flops = in(1e12, "half"),
          .int8_flops = in(1e12, "int8"),
          .memory_bytes = in(1e9, "memory"),
          .bus_bytes = in(1e9, "pcie"),
          .peer_bytes = in(1e9, row.contains("nvlink") ? "nvlink" : "pcie"),
          .reach = row.at("reach")};
}

}  // namespace

const std::vector<Card>& cards() {
  static const std::vector<Card> all = [] {
    const Json table = parse_toml(std::string(embedded_file("cards.toml").value()), "cards.toml");
    std::vector<Card> rows;
    for (const Json& row : table.at("cards")) rows.push_back(card_of(row.at("name"), row));
    return rows;
  }();
  return all;
}

const Card* find_card(const std::string& name) {
  const auto is_it = [wanted = plain(name)](const std::string& one) { return plain(one) == wanted; };
  const auto found = std::ranges::find_if(cards(), [&](const Card& card) {
    return is_it(card.name) || is_it(card.title) || std::ranges::any_of(card.aliases, is_it);
  });
  return found == cards().end() ? nullptr : &*found;
}

const Card& card_named(const std::string& name) {
  if (const Card* card = find_card(name)) return *card;
  constexpr size_t longest = 64;
  const std::string shown = name.substr(0, longest);
  std::vector<std::string> names;
  std::ranges::transform(cards(), std::back_inserter(names), [](const Card& card) { return plain(card.name); });
  const auto close = nearest(plain(shown), names);
  fail("--gpu is \"", shown, "\", which is not a card that Gesso knows. ",
       close ? concat("Did you mean ", find_card(*close)->name, "? ") : "",
       "`gesso plan --gpu list` shows them. For another card, name a like one and set memory.budget.");
}

}  // namespace gesso
