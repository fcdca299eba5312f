#!/usr/bin/env bash
# Trains on every GPU of several nodes. The arguments are those of `stoker train`.
# Submit the same command again to resume, on any number of nodes.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --requeue
# Five minutes before the time limit, save and stop.
#SBATCH --signal=USR1@300
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280 # By default, torchrun allows only 30 seconds for the save.

srun torchrun --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc_per_node gpu --max-restarts 3 \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29500" \
  -m stoker train --parallel.shard true "$@"
