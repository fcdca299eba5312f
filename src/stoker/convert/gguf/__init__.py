"""Exports for llama.cpp and Ollama."""
