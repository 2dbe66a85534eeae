"""The commands of ./dev. They use the standard library alone, because they run before anything is installed."""
