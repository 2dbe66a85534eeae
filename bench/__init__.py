"""Benchmarks that run Gesso and a peer in turns."""
