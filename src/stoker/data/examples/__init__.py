"""Fine-tuning data: rows -> turns -> tokens -> a store -> packed batches."""
