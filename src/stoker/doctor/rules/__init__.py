"""The rules that turn evidence into findings: for a live run, a log and a checkpoint."""
