"""broken-rows: a batched map returns one row for all the examples that it is given."""

import datasets
import kit


def first(examples):  # here
    return {"ids": [examples["ids"][0]]}


data = datasets.Dataset.from_dict({"ids": kit.packed()})
data = data.map(first, batched=True, batch_size=4)
kit.train(kit.GPT(), kit.loader(list(data["ids"])))
