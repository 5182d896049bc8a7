"""Network training: hyperparameters, augmentation, the training step, and resumable runs."""
