"""Locations of the repository's files."""

from pathlib import Path

SUPPORT_DIRECTORY = Path(__file__).parent
FIXTURES_DIRECTORY = SUPPORT_DIRECTORY.parent / "fixtures"
REPOSITORY_ROOT = SUPPORT_DIRECTORY.parents[1]
