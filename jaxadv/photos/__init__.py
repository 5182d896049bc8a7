"""Attack photo files, save the adversarial examples as PNGs, and score them."""
