"""Evaluation of a model's robustness over a whole dataset."""
