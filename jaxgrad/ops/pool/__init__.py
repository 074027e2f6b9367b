"""Pooling, with the arguments of PyTorch and of flax."""
