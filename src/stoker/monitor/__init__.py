"""Recording the health of any PyTorch run, and keeping a bad step from ruining it.

`guard.py` decides whether to skip a step, and `recorder.py` computes the metrics. The trainer uses
both directly, and `monitor.py` wraps them for a user's own loop. Nothing here knows our model.
"""
