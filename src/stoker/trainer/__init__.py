"""Training a run, in the order that things happen:

launch.py         the whole life of a run, with restarts (`fallback.py`)
setup.py          rank 0 drafts the settings (`draft.py`), opens the data, and writes the folder
state.py          builds the model and the optimizers; it is what a checkpoint holds
startup_check.py  compares the fast kernels with plain PyTorch
loop.py           the training step, and the loop around it

The loop calls `validation.py`, `monitoring.py`, `rollback.py` and `live_diagnosis.py`.
"""
