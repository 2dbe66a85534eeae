#include "hub/account.h"

#include <fstream>
#include <set>

#include "util/system.h"
#include "util/text.h"

namespace gesso {

fs::path hub_home() {
  return resolve(fs::current_path(), variable("HF_HOME", user_cache_folder().parent_path() / "huggingface"));
}

std::string hub_endpoint() {
  const std::string url = variable("HF_ENDPOINT", "https://huggingface.co");
  return url.substr(0, url.find_last_not_of('/') + 1);
}

std::string hub_token() {
  std::string stored;
  std::ifstream(resolve(fs::current_path(), variable("HF_TOKEN_PATH", hub_home() / "token"))) >> stored;
  return std::string(trim(variable("HF_TOKEN", variable("HUGGING_FACE_HUB_TOKEN", stored))));
}

bool hub_is_offline() {
  return std::set<std::string>{"1", "on", "yes", "true"}.contains(ascii_lowercase(variable("HF_HUB_OFFLINE")));
}

}  // namespace gesso
