"""Small vocabularies in the files that ModelScope's GPT-3 uses."""

import tokenizers
from vocabularies import TEXT

# jieba's cut of TEXT. BPE is trained without it, so that its merges cross these words.
WORDS = {
    TEXT: "小猫|看见|了|一条|河|。|The| |cat| |sees| |the| |moon|.|\n|我|的|朋友|喜欢|春天|的|花|。"
}


def write_jieba_vocabulary(folder, marks_words=False):
    trained = tokenizers.SentencePieceBPETokenizer(add_prefix_space=marks_words)
    special = ["<unk>", "<|endoftext|>", "<sep>"]
    trained.train_from_iterator(
        [TEXT.replace("\n", ""), "< > | endoftext sep"] * 3,
        vocab_size=100,
        special_tokens=special,
        show_progress=False,
    )
    trained.add_special_tokens(["\n"])
    trained.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


def jieba_ids(path, text):
    backend = tokenizers.Tokenizer.from_file(str(path))
    return [token_id for word in WORDS[text].split("|") for token_id in backend.encode(word).ids]


def write_bert_vocabulary(folder):
    folder.mkdir(parents=True, exist_ok=True)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "小", "猫", "，", "cat", "##s"]
    (folder / "vocab.txt").write_text("\n".join(tokens), encoding="utf-8")
