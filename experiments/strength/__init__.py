"""Attack strength and correctness, compared with other libraries and certified bounds."""
