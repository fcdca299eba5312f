"""Tests the CUDA path and measures it, on one GPU, in ten minutes with no install or download."""
