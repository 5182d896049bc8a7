"""CPU implementations of convolution and pooling, and control over XLA's loop fusion on CPU."""
