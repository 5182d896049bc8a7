"""Run directories: their files, their chunks, and the settings and hashes that identify a run."""
