"""Experiments for docs/results.md. Run each as `python -m experiments.GROUP.NAME`."""

import jaxadv as ja

# Use the CLI's CPU device count. `split_cpu` must precede any JAX computation, even at import time.
ja.split_cpu()
