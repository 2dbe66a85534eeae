"""The miniature model and the fine-tune that `./dev demo` runs on it."""
