"""Converting our tokenizer to llama.cpp's.

A GGUF file cannot hold pre-tokenizer rules. It can only name a set that is built into llama.cpp.
"""

import json
from dataclasses import dataclass
from typing import Any

import gguf
from gguf import TokenType

from stoker import console
from stoker.data.tokenizer import Tokenizer
from stoker.data.tokenizer.bpe import WORDS
from stoker.data.tokenizer.huggingface import HuggingFaceTokenizer
from stoker.errors import StokerError
from stoker.i18n import Message, tr

Json = dict[str, Any]

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
)
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_STOKER_OLD_START = r"'(?i:[sdmt]|ll|ve|re)|[\t -/:-@"


def _case_aware_pattern(suffix: str, number: str) -> str:
    """A split pattern that begins a new word at a capital letter."""
    lead = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    marks = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
    return f"{lead}*{lower}+{suffix}|{lead}+{lower}*{suffix}|{number}|{marks}|{_SPACES}"


# (the patterns in order, whether a word in the vocabulary skips the merges) -> llama.cpp's name
SPLITS: dict[tuple[tuple[str, ...], bool], str] = {
    ((WORDS,), False): "qwen2",
    ((_GPT2,), False): "gpt-2",
    ((r"\p{N}", _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",
    (_DEEPSEEK3, False): "deepseek-v3",
    ((_case_aware_pattern(f"{_CONTRACTION}?", r"\p{N}{1,3}"),), False): "gpt-4o",
    ((_case_aware_pattern("", r"\p{N}"),), True): "tekken",
}
_PHI3_NEEDS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}


@dataclass
class Vocabulary:
    tokens: list[str]
    types: list[TokenType]
    split: str | None = None  # for byte-level BPE, with `merges`
    merges: list[str] | None = None
    scores: list[float] | None = None  # for SentencePiece
    space_prefix: bool = False
    strips_as_phi3: bool = False

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        # llama.cpp strips white space after special tokens if it finds "phi-3" in the name.
        writer.add_name("Stoker Phi-3" if self.strips_as_phi3 else "Stoker")
        writer.add_tokenizer_model("gpt2" if self.split else "llama")
        writer.add_tokenizer_pre(self.split or "default")
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        writer.add_token_merges(self.merges or [])
        writer.add_token_scores(self.scores or [])
        writer.add_add_space_prefix(self.space_prefix)
        if TokenType.UNKNOWN in self.types:
            writer.add_unk_token_id(self.types.index(TokenType.UNKNOWN))


def read_vocabulary(tokenizer: Tokenizer, rows: int, opens_with_token: bool) -> Vocabulary:
    """Gives a token for each of the embedding's `rows`, with placeholders for its padding.

    `opens_with_token` says that every prompt begins with a special token.
    """
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        raise _unsupported(Message("it segments words with jieba, which llama.cpp lacks"))
    rules = json.loads(tokenizer.backend.to_str())
    model = rules["model"]
    if model["type"] != "BPE":
        raise _unsupported(Message("it is {kind}, and only BPE can be written", kind=model["type"]))
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise _unsupported(Message("llama.cpp's BPE has no {option}", option=option))
    vocabulary = _tokens(rules, rows)
    normalizers = _steps(rules["normalizer"], "normalizers")
    splitters = _steps(rules["pre_tokenizer"], "pretokenizers")
    if splitters and splitters[-1]["type"] == "ByteLevel":
        _check_normalizers(normalizers)
        vocabulary.split = _split_name(splitters, model["ignore_merges"])
        vocabulary.merges = [" ".join(pair) for pair in model["merges"]]
        if not vocabulary.merges:
            raise _unsupported(
                Message("it has no merges. Train with a larger tokenizer.vocab_size")
            )
    else:
        vocabulary.space_prefix = _has_space_prefix(normalizers + splitters, opens_with_token)
        _add_pieces(vocabulary, model)
    _check_stripping(vocabulary, rules["added_tokens"])
    return vocabulary


def _unsupported(cause: Message) -> StokerError:
    return StokerError(
        "GGUF cannot hold this model's tokenizer: {cause}.\n"
        "An export to a folder keeps the tokenizer, for Transformers and vLLM.",
        cause=cause,
    )


def _steps(step: Json | None, key: str) -> list[Json]:
    if step and step["type"] == "Sequence":
        return [leaf for child in step[key] for leaf in _steps(child, key)]
    return [step] if step else []


def _tokens(rules: Json, rows: int) -> Vocabulary:
    known = {number: (text, TokenType.NORMAL) for text, number in rules["model"]["vocab"].items()}
    for added in rules["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        known[added["id"]] = added["content"], kind
    if beyond := sum(number >= rows for number in known):
        console.note(
            tr("Tokens left out, since the embedding has no row for them: {count:,}.", count=beyond)
        )
    entries = [known.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(rows)]
    return Vocabulary([text for text, _ in entries], [kind for _, kind in entries])


def _check_normalizers(normalizers: list[Json]) -> None:
    if others := [step["type"] for step in normalizers if step["type"] != "NFC"]:
        raise _unsupported(Message("llama.cpp has no {kind} normalizer", kind=others[0]))
    if normalizers:
        console.note(
            tr("llama.cpp does not normalise text. Give it text in NFC form, as most text is.")
        )


def _split_name(splitters: list[Json], ignore_merges: bool) -> str:
    *splits, to_bytes = splitters
    patterns = (*map(_pattern, splits), *([_GPT2] if to_bytes["use_regex"] else []))
    if to_bytes["add_prefix_space"]:
        raise _unsupported(
            Message("it puts a space before each text, and llama.cpp's byte-level BPE cannot")
        )
    name = SPLITS.get((patterns, ignore_merges))
    if name in ("gpt-4o", "tekken"):
        console.note(
            tr(
                "llama.cpp's {name} pattern may split words with combining marks, as in Hindi, "
                "differently from this tokenizer.",
                name=name,
            )
        )
    if name:
        return name
    if patterns and patterns[0].startswith(_STOKER_OLD_START):
        raise _unsupported(
            Message(
                "it has the split pattern of earlier versions of Stoker, which llama.cpp lacks. "
                "For GGUF, pretrain again into a new --out, from raw text and with a new tokenizer"
            )
        )
    if (patterns, not ignore_merges) in SPLITS:
        raise _unsupported(
            Message(
                "llama.cpp has its split pattern, but not ignore_merges={value}",
                value=ignore_merges,
            )
        )
    raise _unsupported(
        Message(
            "its split pattern is none of these that llama.cpp has: {names}",
            names=", ".join(SPLITS.values()),
        )
    )


def _pattern(step: Json) -> str:
    if step["type"] == "Digits" and step["individual_digits"]:
        return r"\p{N}"
    if step["type"] == "Split" and "Regex" in step["pattern"]:
        keeps_matches = step["behavior"] == "Removed" and step["invert"]
        if step["behavior"] == "Isolated" or keeps_matches:
            return str(step["pattern"]["Regex"]).replace("\r", r"\r").replace("\n", r"\n")
    raise _unsupported(Message("llama.cpp has no such {kind} pre-tokenizer", kind=step["type"]))


def _has_space_prefix(steps: list[Json], opens_with_token: bool) -> bool:
    """llama.cpp puts a space before the text and after each special token, or else nowhere."""
    prefix = marks_spaces = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                prefix = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                marks_spaces = True
            case {"type": "Split", "pattern": {"String": " "}} if marks_spaces:
                pass  # No space is left to split at.
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                scheme, marks_spaces = step["prepend_scheme"], True
                prefix |= scheme == "always" or (scheme == "first" and not opens_with_token)
            case _:
                raise _unsupported(
                    Message("llama.cpp's SentencePiece has no such {kind} step", kind=step["type"])
                )
    if not marks_spaces:
        raise _unsupported(Message("it is neither byte-level BPE nor SentencePiece's"))
    return prefix


def _add_pieces(vocabulary: Vocabulary, model: Json) -> None:
    """llama.cpp joins any two pieces that spell a third, the one of highest score first."""
    byte_tokens = {f"<0x{byte:02X}>" for byte in range(256)}
    if not model["byte_fallback"]:
        raise _unsupported(
            Message("it has no byte fallback, which llama.cpp's SentencePiece needs")
        )
    scores = {a + b: -float(rank) for rank, (a, b) in reversed(list(enumerate(model["merges"])))}
    vocabulary.scores = [scores.get(token, -1e9) for token in vocabulary.tokens]
    types = vocabulary.types
    for number, token in enumerate(vocabulary.tokens):
        if token in byte_tokens:
            types[number] = TokenType.BYTE
        elif token == model["unk_token"]:
            types[number] = TokenType.UNKNOWN
        elif types[number] == TokenType.USER_DEFINED and "▁" in token and token in scores:
            types[number] = TokenType.NORMAL  # Gemma's runs of spaces, to be printed as spaces
    kinds = zip(vocabulary.tokens, types, strict=True)
    pieces = {token for token, kind in kinds if kind == TokenType.NORMAL}
    merges = set(map(tuple, model["merges"]))
    for piece in sorted(pieces):
        for pair in ((piece[:i], piece[i:]) for i in range(1, len(piece))):
            if pair not in merges and pieces.issuperset(pair):
                raise _unsupported(
                    Message(
                        "llama.cpp would join {left!r} and {right!r}, and it does not",
                        left=pair[0],
                        right=pair[1],
                    )
                )


def _check_stripping(vocabulary: Vocabulary, added: list[Json]) -> None:
    """Warns of added tokens that strip the white space beside them, which GGUF cannot express."""
    right = {token["content"] for token in added if token["rstrip"]}
    as_phi3 = {token["content"] for token in added} - _PHI3_NEEDS | {"</s>"}
    vocabulary.strips_as_phi3 = right == as_phi3 and _PHI3_NEEDS.issubset(vocabulary.tokens)
    others = {token["content"] for token in added if token["lstrip"] or token["single_word"]}
    if differing := sorted(others if vocabulary.strips_as_phi3 else others | right):
        console.note(
            tr(
                "llama.cpp keeps the white space beside tokens such as {token} ({count:,} in "
                "all), where this tokenizer drops it.",
                token=differing[0],
                count=len(differing),
            )
        )
