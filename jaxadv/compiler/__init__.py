"""Analyses and transformations of a model's jaxpr: rewrites for speed, inspection and BPDA."""

from jaxadv.compiler.rewrite import accelerate, find_live_slices, specialize_function

__all__ = ["accelerate", "find_live_slices", "specialize_function"]
