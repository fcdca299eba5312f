"""Estimating a run's memory and speed from its settings, and finding a layout that fits."""
