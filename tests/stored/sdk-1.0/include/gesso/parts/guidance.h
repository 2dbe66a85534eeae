#pragma once

#include <gesso/model.h>

namespace gesso::parts {

/// What a sampler calls at each step. `time` is [B].
using Denoiser = std::function<Tensor(const Tensor& x, const Tensor& time)>;

/// The model's prediction for the request's prompt, with classifier-free guidance if there is a negative prompt and
/// the scale is above 1. The two passes run one after the other, which halves the memory. Both arguments must outlive
/// it.
inline Denoiser guided(const Model& model, const SampleRequest& request) {
  return [&](const Tensor& x, const Tensor& time) {
    Tensor towards = model.predict(x, time, request.prompt);
    if (!request.negative || request.guidance <= 1) return towards;
    const Tensor away = model.predict(x, time, *request.negative);
    return away + request.guidance * (towards - away);
  };
}

}  // namespace gesso::parts
