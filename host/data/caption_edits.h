#pragma once

#include <gesso/error.h>

#include "data/caption_history.h"

/// Changes to captions, which are written where and as each is stored, and can be undone.
namespace gesso {

/// The caption is not the one that the user saw.
struct OutdatedCaption : Error {
  using Error::Error;
};

struct CaptionEdit {
  fs::path image;
  std::optional<std::string> was;  ///< tidied; nothing if it had none
  std::string text;
};

/// `dataset` is among `all`. Returns the new caption of each image that got one, since several may share a file.
std::map<std::string, std::string> edit_caption(const Dataset& dataset, const std::vector<Dataset>& all,
                                                const CaptionEdit& edit, const FileCheck& check);

/// Replaces each occurrence of exactly that text, in all captions or in none. Says what it has done.
std::string replace_in_captions(const std::vector<Dataset>& datasets, const std::string& old_text,
                                const std::string& new_text, const FileCheck& check = {});

}  // namespace gesso
