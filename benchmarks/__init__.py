"""Stoker beside its peers. docs/performance.md explains the method."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
