"""Attacks and their components: losses, initializations, step-size schedules and transforms."""
