"""Choosing how turns become text: as pairs with a separator, or through a chat template."""

from collections.abc import Sequence
from functools import cached_property

from stoker.data.column_template import BadRow
from stoker.data.examples.chat_template import ChatTemplate
from stoker.data.examples.pieces import Piece, Template, with_loss_if
from stoker.data.examples.turns import Turn
from stoker.data.tokenizer.base import Tokenizer
from stoker.i18n import Message


class PairTemplate(Template):
    """Writes a source, the separator, the target and the end token."""

    def pieces(self, turns: Sequence[Turn]) -> list[Piece]:
        tokenizer = self.tokenizer
        pieces = [Piece(tokenizer.start_token or "", "frame")] if tokenizer.add_start else []
        for turn in turns:
            if not turn.is_plain:
                raise BadRow(
                    Message("tools and reasoning need a chat template: add --data.format chat")
                )
            if turn.is_answer:
                answer = Piece(turn.content, "target"), Piece(tokenizer.end_token, "target_frame")
                pieces += with_loss_if(turn.trained, answer)
            else:
                pieces += [Piece(turn.content, "source")]
                pieces += [Piece(tokenizer.prompting.separator, "frame")]
        return pieces


class TemplatedPairTemplate(PairTemplate):
    """Also takes pairs that are templated already, or spell start and end tokens."""

    @cached_property
    def _chat(self) -> ChatTemplate | None:
        return ChatTemplate.if_usable(self.tokenizer)

    def is_templated(self, turns: Sequence[Turn]) -> bool:
        if self.tokenizer.prompting.separator or not self._chat:
            return False
        return all(turn.is_plain for turn in turns) and self._chat.is_templated(turns)

    def _end_tokens(self) -> Sequence[str]:
        knows_template = self._chat and self.tokenizer.knows_template
        return self._chat.behaviour.end_tokens if self._chat and knows_template else ()

    def pieces(self, turns: Sequence[Turn]) -> list[Piece]:
        if self._chat and self.is_templated(turns):
            return self._chat.templated_pieces(turns)
        tokenizer, pieces = self.tokenizer, super().pieces(self.without_start_and_end(turns))
        start = tokenizer.start_token
        if start and turns[0].content.startswith(start) and not tokenizer.add_start:
            pieces.insert(0, Piece(start, "frame"))
        if turns[-1].is_answer:  # An answer that spells a stop token keeps that one as its end.
            spelled = filter(turns[-1].content.rstrip().endswith, self.stop_tokens)
            pieces[-1] = pieces[-1]._replace(text=next(spelled, tokenizer.end_token))
        return pieces

    def without_start_and_end(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        return self._stripped(turns, self.tokenizer.start_token or "")


def template_for(tokenizer: Tokenizer) -> Template:
    is_chat = tokenizer.prompting.format == "chat"
    return (ChatTemplate if is_chat else TemplatedPairTemplate)(tokenizer)


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """Lists the tokens at which the model was taught to stop. The end token comes last."""
    ids = template_for(tokenizer).stop_ids
    return [*(token_id for token_id in ids if token_id != tokenizer.end_id), tokenizer.end_id]
