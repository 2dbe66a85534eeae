// OneTrainer's embedding, and its additional ones.

#include "import/onetrainer.h"
#include "import/tasks.h"
#include "util/text.h"

namespace gesso::import::onetrainer {
namespace {

/// One embedding's keys, by their names.
using Lookup = std::function<Setting(const std::string&)>;

void import_stop(Import& out, const std::string& table, const Lookup& keys, const Settings& args) {
  const Setting stop = keys("stop_training_after");
  const Setting unit = keys("stop_training_after_unit");
  if (!stop.has_value() || !unit.is_on()) return;
  if (unit.word() != "epoch" || !args["epochs"].is_on())
    return stop.unsupported("Gesso stops after a share of the run; set " + table + "train_share");
  out.set(table + "train_share", std::min(1.0, stop.number() / args["epochs"].number()), stop);
  Import::credit(table + "train_share", unit);
}

void import_one(Import& out, const Lookup& keys, const Settings& args) {
  const Setting token = keys("placeholder");
  const Setting file = keys("model_name");
  if (!keys("train").flag()) {
    if (file.has_value()) file.unsupported("Gesso loads no fixed embedding into training, so its word is plain text");
    return;
  }
  const std::string table = add_embedding(out, token.text(), token, keys("initial_embedding_text"));
  out.copy_if_on(table + "vectors", keys("token_count"));
  import_stop(out, table, keys, args);
  if (file.has_value()) file.unsupported("Gesso starts an embedding from its words, and not from a file");
  if (const Setting output = keys("is_output_embedding"); output.flag())
    output.unsupported("Gesso trains the vectors that go into the encoder, and not those that come out");
}

void report_encoders(const Import& out, const Settings& args) {
  const std::vector<std::string> encoders = split(out.model()["encoders"].get<std::string>(), " ");
  for (const std::string& name : encoders) {
    const Setting learns = args[name + ".train_embedding"];
    const bool is_clip = matches(out.model().value("trainable_encoders", ""), name);
    if (encoders.size() > 1 && args[name + ".include"].flag() && learns.flag() != is_clip)
      learns.unsupported("Gesso teaches a new token to every CLIP encoder, and to no other");
  }
  if (const Setting norm = args["preserve_embedding_norm"]; norm.flag())
    norm.unsupported("Gesso leaves the length of an embedding that starts from words free");
}

}  // namespace

std::optional<Setting> import_embeddings(Import& out, const Settings& args) {
  if (args["training_method"].word() == "embedding")
    import_one(out, [&](const std::string& name) { return args["embedding." + name]; }, args);
  if (const Setting list = args["additional_embeddings"]; list.has_value()) {
    if (!list.key().value.is_array()) list.reject("a list");
    Import::credit("embeddings", list);
    const Keys defaults = out.defaults("").with_defaults("", out.rules()["defaults"]["embedding"]);
    for (int64_t index = 0; Json entry : list.key().value) {
      if (entry.is_object() && entry.value("token_count", Json(1)).is_null()) entry["token_count"] = 0;
      const Keys keys = defaults.with(concat("additional_embeddings.", index++, "."), entry);
      import_one(out, [&](const std::string& name) { return keys[name]; }, args);
      keys.dismiss_own("*", "it changes nothing in what is trained");
    }
  }
  if (out.count_of("embeddings") == 0) return std::nullopt;
  report_encoders(out, args);
  return args[args["embedding_learning_rate"].has_value() ? "embedding_learning_rate" : "learning_rate"];
}

}  // namespace gesso::import::onetrainer
