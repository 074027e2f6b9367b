"""Benchmarks against native XLA, PyTorch and the memory limit. Run `python -m bench --help`."""
