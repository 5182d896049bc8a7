"""JAX implementations of PyTorch's core operations, in tables keyed by ATen name.

Each function takes the arguments of its ATen schema. The tables differ in the axis order that they
require, which `graph.py` provides.
"""
