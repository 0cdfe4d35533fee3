"""jaxlin beside its peers and the memory floor. Run `python -m benchmarks` from the repository root."""
