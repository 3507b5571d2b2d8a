"""Benchmarks. Each checks its result, then times it beside its peers in the same run."""
