# Question generation in Chinese: `text1` holds an answer and its passage, `text2` the question.
#
#   stoker train --data.path corpus.jsonl --train.seq_len 512 --train.steps 600 --out runs/zh
#   stoker finetune --config examples/qa_zh.yaml --model.init_from runs/zh \
#       --data.path train.csv --data.eval_path test.csv --out runs/qa
#   stoker eval runs/qa --data.path test.csv --json runs/qa-scores.json
data:
  source: text1
  target: text2
  too_long: cut_end # Truncate the end of the passage, because the answer comes first.
train:
  seq_len: 512
  batch_size: 8
  epochs: 1
