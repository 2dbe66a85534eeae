#pragma once

#include "files/safetensors.h"
#include "model/opened_model.h"

/// An embedding's file has a word's rows for each text encoder, under ComfyUI's keys.
namespace gesso {

/// `word` is its place among those in training.
void write_embedding(const fs::path& file, const OpenedModel& opened, size_t word, const std::string& token,
                     at::ScalarType type);

/// Teaches the encoders the word in a file of any trainer, and returns it.
std::string attach_embedding(const OpenedModel& opened, const fs::path& file, at::Device device);

}  // namespace gesso
