"""Run time and throughput, compared with PyTorch."""
