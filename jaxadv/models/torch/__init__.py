"""Translate PyTorch modules to JAX, falling back to PyTorch if the translation is invalid."""
