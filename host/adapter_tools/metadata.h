#pragma once

#include <gesso/adapter.h>

#include "adapter_tools/tools.h"
#include "files/safetensors_header.h"

/// The header of a file that is made from others.
namespace gesso {

/// Null if it is absent, or no JSON. Its keys are sorted, since a list of tags may have many thousands.
nlohmann::json json_in(const Metadata& metadata, const std::string& key);

/// Without the hashes of the old tensors and PEFT's scale, and with only the last name of any path.
Metadata carried_over(const Metadata& metadata);

/// What the files agree on, with all their triggers and tags.
Metadata merged(const std::vector<Metadata>& all, const fs::path& out);

void note_ranks(Metadata& metadata, std::optional<RankAndScale> linear, std::optional<RankAndScale> convolutions);

/// As "cat:0.5, dog:1".
std::string names_and_weights(const std::vector<WeightedFile>& files);

}  // namespace gesso
