"""Arguments, configuration and what we need of JAX. Imports nothing else of ours."""

__version__ = "0.1.0"
