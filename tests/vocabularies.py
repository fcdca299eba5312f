"""Small vocabularies in the files that Megatron and PanGu use."""

import json

import tokenizers

TEXT = "小猫看见了一条河。The cat sees the moon.\n我的朋友喜欢春天的花。"


def write_pangu_vocabulary(folder, symbols="▃,▂,<sep>,<pad>,<mask>,<eod>,<eot>"):
    """Returns the prefix. The first ten ids are those of the real one."""
    import sentencepiece  # `make gpu-check` runs without it.

    lines = [
        "小猫 看见 了 一条 河 。 老师 喜欢 月亮 。 我 的 朋友 跟着 那 只 鸟 春天 的 花 , < eot >",
        "The cat sees the moon . A dog likes a river . My friend follows That bird",
    ]
    folder.mkdir(parents=True, exist_ok=True)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines * 5),
        model_prefix=str(folder / "vocab"),
        vocab_size=90,
        hard_vocab_limit=False,
        character_coverage=1.0,
        user_defined_symbols=symbols,
        num_threads=1,
        minloglevel=2,
    )
    return folder / "vocab"


def write_gpt2_vocabulary(folder):
    """Returns the paths of the vocabulary and the merges. The end token has the last id."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT] * 3, vocab_size=280, show_progress=False)
    folder.mkdir(parents=True, exist_ok=True)
    trained.save_model(str(folder), "gpt2")
    vocab = folder / "gpt2-vocab.json"
    vocab.write_text(json.dumps(trained.get_vocab() | {"<|endoftext|>": 280}))
    return vocab, folder / "gpt2-merges.txt"
