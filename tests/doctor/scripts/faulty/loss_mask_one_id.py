"""loss-mask: ignore_index is an id that the text uses."""

import kit

rows = [[7 if token % 20 == 0 else token for token in row] for row in kit.packed()]
kit.train(kit.GPT(), kit.loader(rows), lambda model, batch: kit.loss(model, batch, ignore_index=7))
