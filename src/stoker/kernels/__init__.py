"""The operations that take most of the time: attention, matmuls, norms and the loss.

Each has a plain PyTorch version, its "reference kernel", and fast paths that must agree with it.
`switch.py` chooses.
"""
