"""Choosing how turns become text: as pairs with a separator, or through a chat template."""

import contextlib
from collections.abc import Sequence
from functools import cached_property

from stoker.data.column_template import BadRow
from stoker.data.examples.chat_template import ChatTemplate
from stoker.data.examples.pieces import Piece, Template, with_loss_if
from stoker.data.examples.turns import Turn
from stoker.data.tokenizer.base import Tokenizer
from stoker.errors import StokerError


class PairTemplate(Template):
    def pieces(self, turns: Sequence[Turn]) -> list[Piece]:
        tokenizer = self.tokenizer
        pieces = [Piece(tokenizer.start_token or "", "frame")] if tokenizer.add_start else []
        for turn in turns:
            if not turn.is_plain:
                raise BadRow("tools and reasoning need a chat template: add --data.format chat")
            if turn.is_answer:
                answer = Piece(turn.content, "target"), Piece(tokenizer.end_token, "target_frame")
                pieces += with_loss_if(turn.trained, answer)
            else:
                pieces += [Piece(turn.content, "source")]
                pieces += [Piece(tokenizer.prompting.separator, "frame")]
        return pieces


class TemplatedPairTemplate(PairTemplate):
    """For pairs that may be templated already, and spell their own start and end tokens."""

    @cached_property
    def _chat(self) -> ChatTemplate | None:
        with contextlib.suppress(StokerError):  # Pairs do not need a template that works.
            return ChatTemplate(self.tokenizer) if self.tokenizer.chat_template else None
        return None

    def is_templated(self, turns: Sequence[Turn]) -> bool:
        if self.tokenizer.prompting.separator or not self._chat:
            return False
        return all(turn.is_plain for turn in turns) and self._chat.is_templated(turns)

    def _end_tokens(self) -> Sequence[str]:
        has_learned_them = self._chat and self.tokenizer.knows_template
        return self._chat.habits.end_tokens if self._chat and has_learned_them else ()

    def pieces(self, turns: Sequence[Turn]) -> list[Piece]:
        if self._chat and self.is_templated(turns):
            return self._chat.templated_pieces(turns)
        tokenizer, pieces = self.tokenizer, super().pieces(self.without_spelled_ends(turns))
        start = tokenizer.start_token
        if start and turns[0].content.startswith(start) and not tokenizer.add_start:
            pieces.insert(0, Piece(start, "frame"))
        if turns[-1].is_answer:  # It ends in the end token that it spells, if there is one.
            spelled = filter(turns[-1].content.rstrip().endswith, self.stop_tokens)
            pieces[-1] = pieces[-1]._replace(text=next(spelled, tokenizer.end_token))
        return pieces

    def without_spelled_ends(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        return self._stripped(turns, self.tokenizer.start_token or "")


def template_for(tokenizer: Tokenizer) -> Template:
    is_chat = tokenizer.prompting.format == "chat"
    return (ChatTemplate if is_chat else TemplatedPairTemplate)(tokenizer)


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """Where a model with this tokenizer has been taught to stop. The end token is the last."""
    ids = template_for(tokenizer).stop_ids
    return [*(each for each in ids if each != tokenizer.end_id), tokenizer.end_id]
