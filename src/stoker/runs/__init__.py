"""The run folder, its checkpoints and its logs. No other package writes or reads them.

folder.py        the files of a run, its lock, and the checks made when it resumes
checkpoints.py   what a checkpoint holds; finding, verifying, pruning and loading checkpoints
saving.py        writing a checkpoint from every rank, in the background
log_writer.py    writing metrics.jsonl, events.jsonl and TensorBoard's files
logs/            reading logs, ours and other trainers'
torch_file.py    reading a file of `torch.save` without executing it

This file and `logs/` import no torch, so that `stoker report` and `stoker doctor LOG` start fast.
"""

METRICS_FILE, EVENTS_FILE = "metrics.jsonl", "events.jsonl"
# The format version of both files. Each `start` event states it; a log that has none is version 1.
LOG_VERSION = 1
