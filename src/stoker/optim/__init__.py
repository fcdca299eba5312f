"""The optimizers (Muon and AdamW), their leaner storage, schedules and fp16 loss scaling."""
