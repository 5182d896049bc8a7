"""Universal perturbations and patches: one perturbation that is applied to all images."""
