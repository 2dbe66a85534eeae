#include "checkpoint/checkpoint.h"

#include <gesso/error.h>
#include <gesso/log.h>

#include "checkpoint/run_folder.h"
#include "files/atomic_write.h"
#include "files/digest.h"
#include "files/safetensors.h"

namespace gesso {
namespace {

constexpr int64_t format_version = 1;
constexpr const char* state_name = "state.json";
constexpr const char* weights_name = "weights.safetensors";
constexpr const char* optimizer_name = "optimizer.safetensors";

/// Not damage, so an older checkpoint must not take its place.
struct TooNew : Error {
  using Error::Error;
};

Json checksums(const fs::path& folder, const Json& state) {
  return {{"state", digest(to_text(state))},
          {weights_name, digest_file(folder / weights_name)},
          {optimizer_name, digest_file(folder / optimizer_name)}};
}

void restore_file(const fs::path& file, const TensorMap& live) {
  const Safetensors saved(file);
  const auto mismatch = [&](const std::string& what) {
    fail(file.string(), " does not fit this model and config: ", what,
         ". Use the model and the optimizer's options that it was trained with, or pass --new.");
  };
  if (saved.tensors().size() != live.size())
    mismatch(concat("it has ", saved.tensors().size(), " tensors, not ", live.size()));
  for (const auto& [name, tensor] : live) {
    const auto entry = saved.tensors().find(name);
    if (entry == saved.tensors().end() || entry->second.sizes() != tensor.sizes())
      mismatch(concat("it has no ", name, " of the shape ", tensor.sizes()));
    copy_from_file(tensor, entry->second);
  }
}

}  // namespace

Checkpoint::Checkpoint(fs::path folder) : folder_(std::move(folder)) {
  const auto damaged = [&](const auto&... why) {
    fail("The checkpoint ", folder_.string(), " is damaged: ", why..., ".");
  };
  for (const char* name : {state_name, weights_name, optimizer_name}) {
    if (!fs::exists(folder_ / name)) fail(folder_.string(), " is not a whole checkpoint: it has no ", name, ".");
  }
  try {
    const Json file = Json::parse(MappedFile(folder_ / state_name).bytes());
    if (file.at("version").get<int64_t>() > format_version) {
      throw TooNew(concat("The checkpoint ", folder_.string(), " has format version ", file["version"],
                          ", but this Gesso reads up to version ", format_version, ". Upgrade Gesso."));
    }
    const Json& state = file.at("state");
    const Json found = checksums(folder_, state);
    for (const auto& [name, sum] : found.items()) {
      if (file.at("checksums").at(name) != sum) damaged("the checksum of ", name, " does not match");
    }
    state_ = {.step = state.at("step"),
              .global_batch = state.at("global_batch"),
              .family = state.at("family"),
              .quantize = state.at("quantize"),
              .data = state.at("data"),
              .settings = state.at("settings"),
              .counters = nlohmann::json(state.at("counters"))};
  } catch (const Json::exception&) {
    damaged(state_name, " does not parse");
  }
}

std::optional<Checkpoint> Checkpoint::newest(const fs::path& run_folder) {
  std::map<int64_t, fs::path, std::greater<>> by_step;
  std::error_code absent;
  for (const fs::path& entry : fs::directory_iterator(run_folder / "checkpoints", absent)) {
    if (const auto step = checkpoint_step(entry); step && fs::exists(entry / state_name)) by_step[*step] = entry;
  }
  std::string faults;
  for (const auto& [step, folder] : by_step) {
    try {
      Checkpoint found(folder);
      if (!faults.empty()) log::warn(concat(faults, "Using the one from step ", step, " instead."));
      return found;
    } catch (const TooNew&) {
      throw;
    } catch (const Error& error) {
      faults += concat(error.what(), " ");
    }
  }
  if (!faults.empty()) fail(faults, "No older one is whole. Restore one from a copy, or start again with --new.");
  return std::nullopt;
}

void Checkpoint::write(const fs::path& folder, const RunState& state, const TensorMap& weights,
                       const TensorMap& optimizer) {
  write_folder(folder, [&](const fs::path& temporary) {
    write_safetensors(temporary / weights_name, lazily(weights));
    write_safetensors(temporary / optimizer_name, lazily(optimizer));
    const Json fields{{"step", state.step},
                      {"global_batch", state.global_batch},
                      {"family", state.family},
                      {"quantize", state.quantize},
                      {"data", state.data},
                      {"settings", state.settings},
                      {"counters", nlohmann::json(state.counters)}};
    const Json file{{"version", format_version}, {"state", fields}, {"checksums", checksums(temporary, fields)}};
    write_file(temporary / state_name, to_text(file, 2) + "\n");
  });
}

void Checkpoint::restore(const TensorMap& weights, const TensorMap& optimizer) const {
  restore_file(folder_ / weights_name, weights);
  restore_file(folder_ / optimizer_name, optimizer);
}

}  // namespace gesso
