"""Training on many devices. Parallelism is applied to a plain model from outside.

world.py              the processes of a run: joining, exchanging values, exiting together
watchdog.py           ends the job when a rank hangs, and names that rank
mesh.py               the device mesh, which has one axis for each kind of parallelism
parallelism.py        `Parallelism`, which is all that the training loop calls
build_model.py        applies each kind to the decoder, in the right order
data_parallel.py      DDP and FSDP: ranks read different parts of the batch
tensor_parallel.py    splits each matrix
pipeline.py           splits the blocks into stages
context_parallel.py   splits the sequence
expert_parallel.py    splits the experts of a MoE
collectives.py        all-reduce and all-to-all with gradients
"""
