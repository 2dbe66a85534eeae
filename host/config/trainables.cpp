#include "config/trainables.h"

#include <gesso/adapter.h>
#include <gesso/parameter_groups.h>

#include "config/components.h"
#include "config/schema.h"
#include "plugins/catalog.h"
#include "util/text.h"

namespace gesso {
namespace {

using enum Trainable::Kind;

/// Those that a kind has no use for are passed over, so that trying another kind is a matter of one word.
void unset_unused_keys(const Table& table, Chosen<AdapterKind>& kind, const AdapterTraits& traits) {
  const bool drops_ranks = traits.is_low_rank && traits.takes_dropout;
  for (const auto& [key, is_used] : {std::pair("rank", traits.has_rank),
                                     {"alpha", traits.has_rank},
                                     {"dropout", traits.takes_dropout},
                                     {"rank_dropout", drops_ranks},
                                     {"module_dropout", drops_ranks},
                                     {"max_norm", traits.is_low_rank},
                                     {"targets", kind.component != nullptr && !traits.is_side_network}}) {
    if (is_used) continue;
    if (table.values.contains(key)) warn_of_unused_key(table, key, kind.name);
    kind.options.set(key, {});
  }
}

AdapterSettings adapter_from(const Table& table, Chosen<AdapterKind> kind, Catalog& catalog) {
  const Options options = kind.options;
  if (const auto rank = given<int64_t>(options, "rank"))
    kind.options.set("alpha", given<double>(options, "alpha").value_or(*rank));
  const auto number = [&](const char* key) { return given<double>(options, key).value_or(0); };
  AdapterSettings settings{.kind = kind,
                           .dropout = number("dropout"),
                           .rank_dropout = number("rank_dropout"),
                           .module_dropout = number("module_dropout"),
                           .max_norm = number("max_norm"),
                           .init_from = given<std::string>(options, "init_from").value_or(""),
                           .helper = given<std::string>(options, "helper").value_or("")};
  if (const void* ups = kind.component != nullptr ? kind.component->extension(HasUpMatrices::name) : nullptr)
    settings.lr_ratio = static_cast<const HasUpMatrices*>(ups)->rate_ratio(options);
  if (!settings.init_from.empty() && kind.component == nullptr)
    table.reject("init_from", "adapter.init_from is set, but adapter.name is \"", kind.name, "\". Keep one.");
  if (!settings.init_from.empty() || !settings.helper.empty()) settings.readers = adapter_kinds(catalog, kind.name);
  for (const auto& [key, value] : table.values.items()) settings.stated.push_back(key);
  return settings;
}

std::vector<Trainable> networks_from(const Table& table, const Chosen<AdapterKind>& kind, const AdapterTraits& traits) {
  const bool encoders = kind.options.get<bool>("text_encoders");
  if (traits.is_side_network || kind.name == frozen_denoiser) {
    if (encoders) {
      table.reject("text_encoders", "adapter.text_encoders is true, but adapter.name is \"", kind.name,
                   "\", which has nothing to train in them. Change one.");
    }
    return traits.is_side_network ? std::vector{Trainable{Role::side_network, weights}} : std::vector<Trainable>();
  }
  Trainable denoiser{Role::denoiser, kind.component != nullptr ? adapter : weights};
  if (denoiser.kind == adapter) {
    denoiser.targets = kind.options.get<std::vector<std::string>>("targets");
    if (denoiser.targets.empty())
      table.reject("targets", "adapter.targets is empty, so nothing would be trained. Remove it.");
  }
  if (!encoders) return {denoiser};
  return {denoiser, {.role = Role::text_encoder, .kind = denoiser.kind, .targets = {"blocks"}}};
}

void add_word(const Table& table, Config& config) {
  const Options options = table.check(host_options("embeddings"));
  const NewWord word{.key = table.key,
                     .token = std::string(trim(given<std::string>(options, "token").value_or(""))),
                     .init = given<std::string>(options, "init").value_or(""),
                     .vectors = given<int64_t>(options, "vectors")};
  if (word.token.empty() || word.token.find_first_of(", \t\n") != std::string::npos)
    table.reject("token", table.path("token"), " should be one word without a comma, as in token = \"<mochi>\".");
  for (const NewWord& other : config.words) {
    if (ascii_lowercase(other.token) == ascii_lowercase(word.token))
      table.reject("token", other.key, " and ", word.key, " both have the token ", word.token, ". Change one.");
  }
  config.trainables.push_back({.role = Role::text_encoder,
                               .kind = tokens,
                               .word = config.words.size(),
                               .own_rate = given<double>(options, "lr"),
                               .share = options.get<double>("train_share")});
  config.words.push_back(word);
  config.settings["embeddings"].push_back(settings_of(options, host_options("embeddings")));
}

}  // namespace

void read_trainables(const Table& root, Catalog& catalog, Config& config) {
  const Table table = root.child("adapter");
  Chosen<AdapterKind> kind = choose_adapter(table, catalog);
  const AdapterTraits traits = kind.component != nullptr ? kind.component->traits(kind.options) : AdapterTraits();
  unset_unused_keys(table, kind, traits);
  config.settings["adapter"] = settings_of(kind.options, host_options("adapter"));
  config.adapter = adapter_from(table, kind, catalog);
  config.trainables = networks_from(table, kind, traits);

  config.settings["embeddings"] = Json::array();
  for (const Table& entry : root.children("embeddings")) add_word(entry, config);
  if (config.words.empty()) config.settings.erase("embeddings");
  if (config.trainables.empty()) {
    table.reject("name", "adapter.name is \"", kind.name,
                 "\", so nothing would be trained. Add [[embeddings]] with a token, or choose an adapter.");
  }
}

}  // namespace gesso
