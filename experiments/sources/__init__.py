"""Reproductions of the IOAI tasks, the EPGD paper and adversarial training."""
