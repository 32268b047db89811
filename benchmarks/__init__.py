"""Benchmarks. `scripts/bench` compares rollfit with its peers: see docs/measurements.md."""
