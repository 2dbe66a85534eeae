#pragma once

#include "hub/http.h"
#include "hub/vision_answer.h"

namespace gesso {

/// A server with OpenAI's chat completions, such as Ollama, llama.cpp or vLLM. It gets the key in GESSO_CAPTION_KEY,
/// and no other secret.
class VisionServer {
 public:
  /// `endpoint` may lack its scheme and /v1, or be a whole route. Without a `prompt`, it asks for a short description.
  VisionServer(const std::string& endpoint, std::string model, const std::string& prompt);

  const std::string& model() const { return model_; }

  /// Any other `Error` than a `NoAnswer` means that it is no use going on. A stop signal breaks it off.
  std::string describe(std::string_view png);

 private:
  HttpRequest request_for(const std::string& route) const;
  /// Those that it offers. Nothing if it does not say.
  std::optional<std::vector<std::string>> models() const;
  [[noreturn]] void explain(const HttpResponse& response);

  std::string base_, query_, key_, model_, prompt_;
  bool is_local_ = false;
  int64_t errors_in_a_row_ = 0;
};

}  // namespace gesso
