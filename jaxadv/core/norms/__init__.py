"""Norm-specific operations on the perturbation of one image."""
