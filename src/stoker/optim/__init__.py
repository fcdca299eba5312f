"""The optimizers (Muon and AdamW), learning-rate schedules and fp16 loss scaling."""
