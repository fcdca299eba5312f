"""Text in and text out, with prompts framed as the model was trained to see them."""

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from stoker import console
from stoker.config.settings import DataSettings
from stoker.data.column_template import BadRow
from stoker.data.examples.chat_template import ChatTemplate
from stoker.data.examples.encoding import Encoder
from stoker.data.examples.templates import stop_ids, template_for
from stoker.data.examples.turns import Turn
from stoker.data.formats import as_trained, set_prompt_format
from stoker.data.tokenizer.base import Tokenizer
from stoker.errors import StokerError
from stoker.inference.generate import generate
from stoker.inference.messages import Prompt, is_conversation, turns_of
from stoker.inference.options import OPTIONS, checked_option, checked_stop
from stoker.inference.sampling import Sampling
from stoker.inference.text_stream import TextStream
from stoker.model.decoder import Decoder


@dataclass
class TextGenerator:
    model: Decoder
    tokenizer: Tokenizer
    may_need_template: bool = False  # Nobody has said how this model is to be asked.

    def generate(
        self,
        prompt: Prompt | Iterable[Prompt],
        *,
        max_new_tokens: int = OPTIONS["max_new_tokens"].default,
        temperature: float = Sampling.temperature,
        top_k: int = Sampling.top_k,
        top_p: float = Sampling.top_p,
        seed: int | None = None,
        system: str = "",
        repetition_penalty: float = Sampling.repetition_penalty,
        stop: str | Sequence[str] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str | list[str]:
        """The continuation of a prompt or the answer to it or to messages; for several, a list."""
        options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        options["repetition_penalty"] = repetition_penalty
        sampling = Sampling(
            **{name: checked_option(name, value) for name, value in options.items()}
        )
        length = checked_option("max_new_tokens", max_new_tokens)
        given: Any = prompt
        if isinstance(given, Iterable) and not isinstance(given, str | Mapping):
            given = list(given)
        is_one = not isinstance(given, list) or is_conversation(given)
        asked = [given] if is_one else given
        model = self
        if tools or chat_template_kwargs or any(map(is_conversation, asked)):
            # A copy, so that later prompts of plain text are still continued.
            model = replace(self, tokenizer=copy.copy(self.tokenizer))
            model.expect_turns()
        opening = model.system_turns(system)
        prompts = [model.encode(turns_of(p, opening, tools, chat_template_kwargs)) for p in asked]
        self.require_room(max(map(len, prompts), default=0), length)
        made = model.complete(prompts, length, sampling, checked_stop(stop))
        return made[0] if is_one else made

    def complete(
        self, prompts: list[list[int]], max_new_tokens: int, sampling: Sampling, stop: Sequence[str]
    ) -> list[str]:
        answers = [""] * len(prompts)
        for number, text in self._texts(prompts, max_new_tokens, sampling, stop):
            answers[number] += text
        return answers

    def stream(
        self, prompt: list[int], max_new_tokens: int, sampling: Sampling, stop: Sequence[str] = ()
    ) -> Iterator[str]:
        return (text for _, text in self._texts([prompt], max_new_tokens, sampling, stop))

    @torch.inference_mode()
    def _texts(
        self, prompts: list[list[int]], max_new_tokens: int, sampling: Sampling, stop: Sequence[str]
    ) -> Iterator[tuple[int, str]]:
        """A prompt's number and more of its text."""
        self._note_unused_template()
        end_ids, vocab_size = stop_ids(self.tokenizer), self.tokenizer.vocab_size
        streams = [TextStream(self.tokenizer, prompt, stop) for prompt in prompts]
        ended: set[int] = set()
        for number, token in generate(
            self.model, prompts, max_new_tokens, sampling, end_ids, vocab_size, ended=ended
        ):
            if token not in end_ids:
                yield number, streams[number].add(token)
            if streams[number].has_stopped:
                ended.add(number)
        for number, stream in enumerate(streams):
            yield number, stream.end()

    def _note_unused_template(self) -> None:
        is_unused = self.tokenizer.chat_template and self.tokenizer.prompting.format == "text"
        if self.may_need_template and is_unused:
            self.may_need_template = False
            console.note(
                "This model has a chat template, and the prompt goes in without it. To ask an "
                'instruct model, add --data.format chat (in Python, load(..., format="chat")). '
                "To continue plain text with no note, give --data.format text."
            )

    def expect_turns(self) -> None:
        """Turns the chat template on, unless the model has only learned pairs."""
        if self.tokenizer.prompting.format == "text" or self.tokenizer.serves_chats:
            set_prompt_format(
                self.tokenizer, as_trained(DataSettings(format="chat"), self.tokenizer)
            )

    def system_turns(self, system: str) -> list[Turn]:
        if system and self.tokenizer.prompting.format != "chat":
            raise StokerError(
                "A system prompt needs a chat template: add --data.format chat, or in Python "
                'load(..., format="chat").'
            )
        return [Turn("system", system)] if system else []

    def encode(self, turns: list[Turn]) -> list[int]:
        return self.encode_within(turns, sys.maxsize)[0]

    def encode_within(self, turns: list[Turn], most: int) -> tuple[list[int], bool]:
        """The prompt, shortened to fit, and whether it was truncated."""
        for turn in turns:
            if not isinstance(turn.content, str):
                raise StokerError(f"A prompt is a str, not {type(turn.content).__name__}.")
            try:
                turn.content.encode()
            except UnicodeEncodeError:
                raise StokerError(
                    "The prompt is not UTF-8. Check the terminal's encoding."
                ) from None
        if self.tokenizer.prompting.format == "text":
            ids = self.tokenizer.encode_prompt(turns[-1].content)
            return ids[-most:], len(ids) > most
        template = ChatTemplate(self.tokenizer) if self._lacks_template(turns) else None
        encoder = Encoder(template or template_for(self.tokenizer))
        try:
            if turns[-1].is_answer:  # The model goes on from it, so it has no end token.
                pieces = encoder.template.pieces(encoder.as_context(turns))
                ids = encoder.encode_all([pieces[:-1]])[0].ids.tolist()
                return ids[-most:], len(ids) > most
            return encoder.fitted_prompt(turns, most, "cut_middle")
        except BadRow as error:
            raise StokerError(f"The prompt cannot be used: {error}.") from None

    def _lacks_template(self, turns: Sequence[Turn]) -> bool:
        """A bare question, for a chat model that was tuned on prompts that came templated."""
        tokenizer, prompting = self.tokenizer, self.tokenizer.prompting
        if prompting.separator or not (prompting.parse_special_tokens and tokenizer.serves_chats):
            return False
        return not any(
            token.strip() and token in turns[-1].content for token in tokenizer.special_ids
        )

    def require_room(self, prompt_tokens: int, new_tokens: int) -> None:
        context, learned = self.model.settings.context, self.model.settings.has_position_table
        if learned and prompt_tokens > context:
            raise StokerError(
                f"The prompt has {prompt_tokens:,} tokens, and the model has {context:,} positions."
            )
        if prompt_tokens + new_tokens > context + 1:
            effect = "it sees only the latest text" if learned else "its text may get worse"
            console.note(f"The model's context is {context:,} tokens; past that, {effect}.")


def stream_text(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    stream = TextStream(tokenizer, prompt)
    yield from map(stream.add, tokens)
    yield stream.end()
