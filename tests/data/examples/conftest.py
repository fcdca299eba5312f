import json

import pytest

from stoker.config.settings import DataSettings, fill
from stoker.data.examples.building import ExampleBuilder
from stoker.data.examples.encoding import Encoder
from stoker.data.examples.rows import detect_format
from stoker.data.examples.templates import template_for
from stoker.data.prompt_format import set_prompt_format
from stoker.data.tokenizer import open_tokenizer


@pytest.fixture
def tokenizer(base):
    return open_tokenizer(base)


@pytest.fixture
def check(tokenizer, tmp_path):
    """(context, trained text) of each example, and the tally."""

    def run(name, content, seq_len=600, **changes):
        path = tmp_path / name
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        data = DataSettings(**changes)
        data = fill(data, format=data.format or detect_format([path], data))
        set_prompt_format(tokenizer, data)
        builder = ExampleBuilder([path], data, Encoder(template_for(tokenizer)), seq_len)
        encoded = [example.encoded for example in builder.examples()]
        assert all(len(ids) <= seq_len for ids, _ in encoded)
        texts = [
            (tokenizer.decode(ids[~m].tolist()), tokenizer.decode(ids[m].tolist()))
            for ids, m in encoded
        ]
        run.account = builder.account
        return texts, builder.tally

    return run
