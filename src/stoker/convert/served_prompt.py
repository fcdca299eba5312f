"""A model's prompt format as servers need it: Jinja for llama.cpp, a Go template for Ollama."""

import itertools
import re
from collections.abc import Sequence

from stoker.data.column_template import BadRow
from stoker.data.examples.chat_template import ChatTemplate
from stoker.data.examples.turns import Turn
from stoker.data.tokenizer import Tokenizer

_MARKER = "\U0010fffd"  # This private-use character marks each turn's content in a probe.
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
        behaviour = self.chat.behaviour
        source = behaviour.plain_source
        if self.tokenizer.start_token is None and behaviour.prints_start_variable:
            return "{% set bos_token = '' %}{{ '' }}" + source  # llama.cpp always sets it.
        return source

    def go(self) -> str | None:
        """Ollama's template, without the BOS token that it adds. None if none can match ours."""
        if not self.chat:
            last = '{{ $last := "" }}{{ range .Messages }}{{ $last = .Content }}{{ end }}'
            return last + "{{ $last }}" + _go_text(self.separator)
        if (frames := self._frames()) is None:
            return None
        generation_prompt = frames.pop(("user", ""))
        lines = ['{{- $last := "" }}{{ range .Messages }}']
        for (before, role), frame in frames.items():
            condition = f'and (eq $last "{before}") (eq .Role "{role}")'
            lines.append("{{- if " + condition + " }}" + _go_text(frame) + "{{ end }}")
        lines.append("{{- .Content }}{{ $last = .Role }}{{ end }}")
        lines.append('{{- if eq $last "user" }}' + _go_text(generation_prompt) + "{{ end }}")
        return "\n".join(lines)

    def _frames(self) -> dict[tuple[str, str], str] | None:
        """The text that the template puts between turns, by the pair of roles around it.

        The role "" is the start or end of the prompt. Returns None if a text varies among chats.
        """
        chats = [_QUESTION, _HISTORY, [*_HISTORY, "assistant", "user"]]
        chats += [["system", *roles] for roles in chats]
        probes = [self._frames_of(roles) for roles in chats]
        all_frames = [frame for probe in probes for frame in probe or ()]
        frames = dict(all_frames)
        if None in probes or any(frames[roles] != text for roles, text in all_frames):
            return None
        return frames

    def _frames_of(self, roles: Sequence[str]) -> list[tuple[tuple[str, str], str]] | None:
        try:
            text = self._rendered(roles)
        except BadRow:
            return None
        if self.adds_start:
            text = text.removeprefix(self.tokenizer.start_token or "")
        parts = re.split(f"{_MARKER}(.){_MARKER}", text)
        frames, order = parts[::2], parts[1::2]
        if order != list(map(str, range(len(roles)))):
            return None
        return list(zip(itertools.pairwise(["", *roles, ""]), frames, strict=True))

    def _rendered(self, roles: Sequence[str]) -> str:
        assert self.chat
        turns = [Turn(role, f"{_MARKER}{n}{_MARKER}") for n, role in enumerate(roles)]
        return "".join(piece.text for piece in self.chat.pieces(turns))


def _go_text(text: str) -> str:
    """A string constant, so that neither Go nor the Modelfile's parser reads anything into it."""
    escaped = re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", r"\n")
    printable = (char if char.isprintable() else f"\\U{ord(char):08x}" for char in escaped)
    return '{{ "' + "".join(printable) + '" }}' if text else ""
