"""The attack engine: the only package that runs attacks on a model and verifies their success."""
