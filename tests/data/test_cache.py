"""The cache gives what tokenising afresh would give."""

import tokenizers
from support import write_rows

from stoker.config.settings import DataSettings
from stoker.data.cache import Cache
from stoker.data.pretrain.documents import Documents
from stoker.data.tokenizer.huggingface import HuggingFaceTokenizer


def test_tokenizers_that_differ_only_in_an_added_tokens_flags_share_no_store(tmp_path):
    documents = Documents([write_rows(tmp_path / "a.jsonl", [{"text": "<x> a"}])], DataSettings())
    counts = []
    for strips in False, True:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE({" ": 0, "a": 1}, []))
        backend.decoder = tokenizers.decoders.Fuse()
        backend.add_special_tokens(["</s>"])
        backend.add_tokens([tokenizers.AddedToken("<x>", rstrip=strips)])
        tokenizer = HuggingFaceTokenizer(backend, "</s>", None, add_start=False)
        counts.append(len(Cache(tmp_path / "cache").store(documents, tokenizer).tokens))
    assert counts == [4, 3]
