# Pretrains a 27M-parameter model on any corpus. Stoker chooses the batch size and the learning
# rates from the size of the model and of the corpus.
#   stoker train --config examples/small.yaml --data.path corpus.jsonl --out runs/small
model:
  preset: small
train:
  epochs: 2
schedule:
  name: cosine
