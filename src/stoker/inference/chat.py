"""A conversation, with each answer streamed as it is written."""

from collections.abc import Generator, Iterator, Sequence

from stoker import console
from stoker.data.examples.turns import Turn
from stoker.inference.sampling import Sampling
from stoker.inference.text_generator import TextGenerator


class Chat:
    """A model that was not tuned on conversations sees each question alone."""

    def __init__(
        self,
        model: TextGenerator,
        system: str,
        max_new_tokens: int,
        sampling: Sampling,
        stop: Sequence[str] = (),
    ) -> None:
        self.model, self.max_new_tokens, self.sampling = model, max_new_tokens, sampling
        self.stop = stop
        self.turns = self.system = model.system_turns(system)

    def clear(self) -> None:
        self.turns = self.system

    def answer(self, question: str) -> Generator[str]:
        """The oldest text is dropped when the conversation outgrows the model's context.

        An answer that is interrupted is remembered as far as it got.
        """
        context = self.model.model.settings.context
        turns = [*self.turns, Turn("user", question)]
        prompt, shortened = self.model.encode_within(
            turns, context - min(self.max_new_tokens, context // 2)
        )
        if shortened:
            console.note(
                f"The model sees only {len(prompt):,} tokens of this chat; /clear starts anew."
            )
        text, is_whole = "", False
        try:
            for part in self.model.stream(prompt, self.max_new_tokens, self.sampling, self.stop):
                text += part
                yield part
            is_whole = True
        finally:
            if self.model.tokenizer.prompting.format == "chat" and (text or is_whole):
                self.turns = [*turns, Turn("assistant", text)]

    def answer_in_full(self, question: str) -> Iterator[str]:
        """For a single prompt, which is never cut."""
        prompt = self.model.encode([*self.system, Turn("user", question)])
        self.model.require_room(len(prompt), self.max_new_tokens)
        return self.model.stream(prompt, self.max_new_tokens, self.sampling, self.stop)
