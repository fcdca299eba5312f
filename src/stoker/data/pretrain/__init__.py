"""Pretraining data: documents -> a token store -> fixed-length sequences. Start at `corpus.py`."""
