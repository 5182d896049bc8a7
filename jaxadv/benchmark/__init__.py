"""The benchmarks of `jaxadv bench`, and their hardware and PyTorch baselines."""
