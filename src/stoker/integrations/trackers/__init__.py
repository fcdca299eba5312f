"""Sending a run's config, metrics, samples and findings to W&B, SwanLab or MLflow."""
