"""Fine-tuning data: records -> turns -> text -> token ids with a loss mask.

    shapes.py, rows.py      which columns a row has, and the turns that they make
    turns.py, messages.py   the `Turn` type, and the forms of messages that are read into it
    templates.py            turns -> pieces of text, as plain pairs or through `chat_template.py`
    encoding.py             pieces -> token ids and a loss mask, truncated to fit
    building.py             runs those steps on every row, and counts what became of each
    store.py, sets.py       examples on disk, and their training and validation sets
    packing.py              examples -> micro-batches

`preferences.py` and `prompts.py` adapt these steps to DPO and GRPO. Throughout, a "source" is the
model's input, and a "target" is the answer that it is trained on.
"""
