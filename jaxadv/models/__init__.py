"""Model adapters and loaders, and the built-in Flax architectures."""
