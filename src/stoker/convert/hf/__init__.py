"""Exports for Transformers and PEFT."""
