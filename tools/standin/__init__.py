"""Has diffusers and transformers write models with random weights, in the published layouts."""
