#include "report/time_text.h"

#include <gesso/error.h>

#include <iomanip>

#include "memory/cards.h"
#include "util/text.h"

namespace gesso {
namespace {

std::string basis_text(const Json& plan) {
  if (plan["timing"] == "measured") return "measured in an earlier run of this model on this device";
  if (plan["device_name"].is_null()) return "calculated for a typical GPU; --gpu names a card";
  return "calculated for the " + plan["device_name"].get<std::string>();
}

}  // namespace

std::string time_text(const Json& plan) {
  std::vector<std::string> parts;
  for (const auto& [name, seconds] : plan["seconds_in"].items()) {
    if (seconds >= 0.5) parts.push_back(concat(name == "updates" ? "steps" : name, " ", format_duration(seconds)));
  }
  const double step = plan["seconds_per_update"];
  return concat("about ", format_duration(std::max(1.0, plan["seconds"].get<double>())), ", at ",
                with_digits(step, step < 10 ? 2 : 3), " s a step",
                plan["resumes_at"] > 0 ? concat(", of which ", format_duration(plan["seconds_left"]), " are left") : "",
                "; ", basis_text(plan), '\n', join(parts));
}

Json cards_json() {
  Json all = Json::array();
  for (const Card& card : cards()) {
    all.push_back({{"name", card.name},
                   {"title", card.title},
                   {"vram_bytes", card.vram},
                   {"capability", card.capability},
                   {"flops", card.half_flops},
                   {"memory_bytes_per_second", card.memory_bytes}});
  }
  return all;
}

std::string cards_text() {
  std::ostringstream out;
  const auto row = [&](const auto& name, const auto& title, const auto&... figures) {
    out << std::left << std::setw(16) << name << std::setw(24) << title << std::right;
    ((out << std::setw(16) << figures), ...) << '\n';
  };
  row("--gpu", "Card", "Usable VRAM", "16-bit TFLOP/s", "Memory GB/s");
  for (const Card& card : cards())
    row(card.name, card.title, format_bytes(card.vram), std::round(card.half_flops / 1e12), card.memory_bytes / 1e9);
  return out.str();
}

}  // namespace gesso
