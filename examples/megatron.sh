#!/usr/bin/env bash
# The flags of PanGu-α's 2.6B launch script, at a size that trains on a laptop.
#
#   examples/megatron.sh DATA_PREFIX SENTENCEPIECE_PREFIX RUN [FLAGS]             PanGu-α
#   examples/megatron.sh DATA_PREFIX vocab.json RUN --merge-file merges.txt [FLAGS]   GPT-2
#
# A later flag overrides an earlier one, so FLAGS can add --fp16 or change any size.
# Set PROCESSES=2 to start two ranks.
set -euo pipefail

usage="usage: $0 DATA_PREFIX VOCABULARY RUN [FLAGS]"
data=${1:?$usage} vocabulary=${2:?$usage} run=${3:?$usage}
shift 3

# `-m stoker megatron` replaces pretrain_gpt2.py in Megatron's script.
exec "${PYTHON:-python}" -m torch.distributed.launch \
    --nproc_per_node "${PROCESSES:-1}" --nnodes 1 --node_rank 0 \
    --master_addr localhost --master_port "${MASTER_PORT:-6000}" \
    -m stoker megatron \
    --model-parallel-size 1 \
    --num-layers 2 \
    --hidden-size 64 \
    --num-attention-heads 4 \
    --batch-size 4 \
    --seq-length 64 \
    --max-position-embeddings 64 \
    --train-iters 200 \
    --lr-decay-iters 160 \
    --lr 3e-3 \
    --lr-decay-style cosine \
    --min-lr 2e-4 \
    --warmup .01 \
    --weight-decay 1e-2 \
    --clip-grad 1.0 \
    --checkpoint-activations \
    --save "$run" \
    --save-interval 100 \
    --load "$run" \
    --data-path "$data" \
    --data-impl mmap \
    --split 949,50,1 \
    --vocab-file "$vocabulary" \
    --distributed-backend "${BACKEND:-gloo}" \
    --log-interval 10 \
    --eval-interval 100 \
    --eval-iters 4 \
    --reset-attention-mask \
    --reset-position-ids \
    --eod-mask-loss \
    "$@"
