"""initial-loss: a lenient load matches no key, as all have a wrapper's prefix."""

import kit

model = kit.GPT()
saved = {f"module.{name}": value for name, value in kit.pretrained().state_dict().items()}
model.load_state_dict(saved, strict=False)  # here
kit.train(model)
