"""The ways to turn the rewrite on: `jit`, `enable` and `optimize`."""
