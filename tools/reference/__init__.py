"""Training with diffusers and PEFT: what the tests compare with, and what the benchmarks time."""
