#pragma once

#include "data/data_plan.h"
#include "model/unpadded_text.h"

namespace gesso {

/// For each `Unpadded` encoder, by its folder. The longest is the encoder's limit where there are too many texts to
/// look at them all, or where its tokenizer cannot be had.
std::map<std::string, TextRows> count_text_rows(const DataPlan& data, const Model& model);

}  // namespace gesso
