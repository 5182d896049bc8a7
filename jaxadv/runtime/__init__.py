"""Compile models separately from the attack code, and run both on the devices."""
