"""The format that a model was trained in, as servers take it: Jinja, and Ollama's Go templates."""

import itertools
import re
from collections.abc import Sequence

from stoker.data.column_template import BadRow
from stoker.data.examples.chat_template import ChatTemplate
from stoker.data.examples.turns import Turn
from stoker.data.tokenizer import Tokenizer

_TEXT = "\U0010fffd"  # stands around what a turn says
_QUESTION, _HISTORY = ["user"], ["user", "assistant", "user"]


class ServedPrompt:
    """For a model that knows no chat template, a prompt is the last message alone."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        prompting = tokenizer.prompting
        self.chat = ChatTemplate(tokenizer) if tokenizer.serves_chats else None
        self.separator = prompting.separator if prompting.format == "pairs" else ""
        start = tokenizer.start_token or ""
        opening = self._rendered(_QUESTION) if self.chat else start
        # A chat has a start token only where its template writes one.
        self.adds_start = tokenizer.add_start and opening.startswith(start)
        self.opens_with_token = prompting.format == "pairs" and self.adds_start
        if self.chat:
            self.opens_with_token = bool(self.chat.special.match(opening))

    def jinja(self) -> str:
        if not self.chat:
            escapes = {"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r"}
            separator = self.separator.translate(str.maketrans(escapes))
            start = "{{ bos_token }}" if self.adds_start else ""
            return start + "{{ messages[-1]['content'] + '" + separator + "' }}"
        habits = self.chat.habits
        source = habits.plain_source
        if self.tokenizer.start_token is None and habits.prints_start_variable:
            return "{% set bos_token = '' %}{{ '' }}" + source  # llama.cpp always has one.
        return source

    def go(self) -> str | None:
        """Without the start token, which Ollama adds. None if it would write other prompts."""
        if not self.chat:
            last = '{{ $last := "" }}{{ range .Messages }}{{ $last = .Content }}{{ end }}'
            return last + "{{ $last }}" + _go_text(self.separator)
        if (frames := self._frames()) is None:
            return None
        cue = frames.pop(("user", ""))
        lines = ['{{- $last := "" }}{{ range .Messages }}']
        for (before, role), frame in frames.items():
            condition = f'and (eq $last "{before}") (eq .Role "{role}")'
            lines.append("{{- if " + condition + " }}" + _go_text(frame) + "{{ end }}")
        lines.append("{{- .Content }}{{ $last = .Role }}{{ end }}")
        lines.append('{{- if eq $last "user" }}' + _go_text(cue) + "{{ end }}")
        return "\n".join(lines)

    def _frames(self) -> dict[tuple[str, str], str] | None:
        """What stands between the texts of two roles. The empty role is the prompt's edge."""
        longer = [*_HISTORY, "assistant", "user"]
        chats = [
            [*opening, *r] for opening in ([], ["system"]) for r in (_QUESTION, _HISTORY, longer)
        ]
        probes = [self._frames_of(roles) for roles in chats]
        found = [frame for probe in probes for frame in probe or ()]
        frames = dict(found)
        if None in probes or any(frames[at] != text for at, text in found):
            return None
        return frames

    def _frames_of(self, roles: Sequence[str]) -> list[tuple[tuple[str, str], str]] | None:
        try:
            text = self._rendered(roles)
        except BadRow:
            return None
        if self.adds_start:
            text = text.removeprefix(self.tokenizer.start_token or "")
        parts = re.split(f"{_TEXT}(.){_TEXT}", text)
        frames, order = parts[::2], parts[1::2]
        if order != list(map(str, range(len(roles)))):
            return None
        return list(zip(itertools.pairwise(["", *roles, ""]), frames, strict=True))

    def _rendered(self, roles: Sequence[str]) -> str:
        assert self.chat
        pieces = self.chat.pieces(
            [Turn(role, f"{_TEXT}{n}{_TEXT}") for n, role in enumerate(roles)]
        )
        return "".join(piece.text for piece in pieces)


def _go_text(text: str) -> str:
    """A string constant, so that neither Go nor the Modelfile's parser reads anything into it."""
    escaped = re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", r"\n")
    printable = (each if each.isprintable() else f"\\U{ord(each):08x}" for each in escaped)
    return '{{ "' + "".join(printable) + '" }}' if text else ""
