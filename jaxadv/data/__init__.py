"""Dataset readers, which return uint8 image arrays and labels."""
