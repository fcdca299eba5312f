"""gradient-sum: the head is in both optimizers."""

import kit

model = kit.GPT()
optimizers = [kit.adamw(model), kit.adamw(model.head)]
for batch in kit.take(kit.loader()):
    kit.loss(model, batch).backward()
    for optimizer in optimizers:
        optimizer.step()  # here
    model.zero_grad()
