"""Rollouts: the model answers each prompt several times, and the rewards score the answers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stoker.config.settings import GrpoSettings
from stoker.data.examples.sets import ExampleSet, Selection
from stoker.data.examples.store import ExampleStore
from stoker.data.shuffle import derive_seed
from stoker.distributed.layout import Layout
from stoker.errors import RewardError
from stoker.inference.generate import generate
from stoker.inference.reasoning import MARKER_TOKENS, after_reasoning, opening_of
from stoker.inference.sampling import PolicySampling
from stoker.model.decoder import Decoder
from stoker.objectives.rewards import Reward, scores_of
from stoker.objectives.trl_arguments import Answer, RewardContext, TrainerState

DEVIATION_EPSILON = 1e-4  # TRL's
CONTEXT_TOKENS = 8
# Names in a row of metrics.jsonl, which a reward's own metric must not overwrite.
TAKEN_NAMES = {
    *("step", "tokens", "loss", "lr", "grad_norm", "tokens_per_s", "loss_scale", "bpb", "kl"),
    *("reward", "reward_std", "reward_max", "flat_groups", "completion_tokens", "cut_answers"),
    *("entropy", "clipped_tokens", "unscored_answers"),
}


class Sample(NamedTuple):
    """JSON values, since a checkpoint may hold them."""

    tokens: list[int]  # with the end token, unless it was cut at the limit
    log_probs: list[float]  # when they were drawn
    scores: list[float | None]  # by each reward
    extras: Mapping[str, Any] = {}  # from `log_extra`


class Rollout:
    """A group of samples for each of `prompts`. Every rank holds all of it."""

    def __init__(
        self,
        prompts: Selection,
        groups: list[list[Sample]],
        sampler: "Sampler",
        logged: Mapping[str, float],
    ) -> None:
        self.prompts, self.groups, self.sampler = prompts, groups, sampler
        self.logged = logged  # through `log_metric`
        # [prompts, samples, rewards]. What has no score is masked, and then in no mean.
        scores = [[sample.scores for sample in group] for group in groups]
        self.scores = np.ma.masked_invalid(np.array(scores, float))
        self.rewards = (self.scores * [each.weight for each in sampler.rewards]).sum(-1)
        # For the log. Where nothing was scored, `unscored_answers` says so.
        self._scored = self.rewards.compressed() if self.rewards.count() else np.zeros(1)
        self.samples = [sample for group in groups for sample in group]

    def _deviations(self) -> np.ndarray:
        """Of each group's rewards: exactly 0 where they are all the same."""
        differs = (self.rewards.max(1) > self.rewards.min(1)).filled(False)
        deviations = np.zeros(len(differs))
        if differs.any():
            deviations[differs] = self.rewards[differs].std(1, ddof=1)
        return deviations

    def advantages(self) -> np.ndarray:
        """How far each sample is above the others of its prompt, in standard deviations."""
        deviations = self._deviations()[:, None]
        centred = (self.rewards - self.rewards.mean(1, keepdims=True)).filled(0)
        return np.where(deviations > 0, centred / (deviations + DEVIATION_EPSILON), 0)

    @property
    def answer_tokens(self) -> int:
        return sum(len(sample.tokens) for sample in self.samples)

    @property
    def cut(self) -> int:
        return sum(sample.tokens[-1] not in self.sampler.stop_ids for sample in self.samples)

    def metrics(self) -> dict[str, float]:
        count, deviations = len(self.samples), self._deviations()
        metrics = {
            "reward": self._scored.mean(),
            "reward_std": deviations.mean(),
            "reward_max": self._scored.max(),
            "flat_groups": (deviations == 0).mean(),
            "completion_tokens": self.answer_tokens / count,
            "cut_answers": self.cut / count,
            # The mean surprise at its own samples estimates a distribution's entropy.
            "entropy": -sum(sum(each.log_probs) for each in self.samples) / self.answer_tokens,
        }
        if unscored := np.ma.count_masked(self.rewards):
            metrics["unscored_answers"] = unscored / count
        if len(rewards := self.sampler.rewards) > 1:
            means = self.scores.reshape(count, -1).mean(0).tolist()
            metrics |= {f"reward/{r.name}": mean for r, mean in zip(rewards, means, strict=True)}
        return {name: float(value) for name, value in metrics.items() if value is not None}

    def best_and_worst(self) -> list[dict[str, Any]]:
        samples: list[dict[str, Any]] = []
        if not self.rewards.count():
            return samples
        for rank, at in ("best", self.rewards.argmax()), ("worst", self.rewards.argmin()):
            group, member = divmod(int(at), len(self.groups[0]))
            store, number = self.prompts.store, self.prompts.numbers[group]
            prompt, sample = store.read(number).ids.tolist(), self.groups[group][member]
            samples.append(
                {
                    "rank": rank,
                    "score": float(self.rewards[group, member]),
                    "row": store.place(number),
                    "prompt": self.sampler.tokenizer.decode(prompt),
                    "text": self.sampler.text_of(prompt, sample.tokens),
                    **({"extra": dict(sample.extras)} if sample.extras else {}),
                }
            )
        return samples


class Sampler:
    def __init__(self, grpo: GrpoSettings, examples: ExampleSet, rewards: Sequence[Reward]) -> None:
        self.grpo, self.tokenizer, self.rewards = grpo, examples.tokenizer, rewards
        self.stop_ids = examples.encoder.template.stop_ids
        self.trainer_state = TrainerState()

    def roll_out(
        self, model: Decoder, layout: Layout, prompts: Selection, group_size: int, seed: int
    ) -> Rollout:
        """Each rank samples and scores its own share of the prompts."""
        places = range(layout.data_rank, len(prompts), layout.data_size)
        seeds = [derive_seed(seed, at, member) for at in places for member in range(group_size)]
        rows = prompts[np.array(places, int).repeat(group_size)]
        context = RewardContext(replace(self.trainer_state))
        own: list[Sample] | RewardError
        try:
            own = self._samples(model, layout, rows, seeds, context)
        except RewardError as error:
            own = error
        groups: list[Any] = [None] * len(prompts)
        of_ranks = layout.of_data_ranks((own, dict(context.metrics)))
        for rank, (samples, _) in enumerate(of_ranks):
            if isinstance(samples, RewardError):
                raise samples
            starts = range(0, len(samples), group_size)
            groups[rank :: layout.data_size] = [samples[at : at + group_size] for at in starts]
        return Rollout(prompts, groups, self, self._means([logged for _, logged in of_ranks]))

    def _means(self, of_ranks: Sequence[Mapping[str, list[float]]]) -> dict[str, float]:
        """Of all the values that were logged under a name, on whichever ranks."""
        taken = TAKEN_NAMES | {f"reward/{reward.name}" for reward in self.rewards}
        means = {}
        for name in sorted({name for logged in of_ranks for name in logged}):
            values = [value for logged in of_ranks for value in logged.get(name, ())]
            is_taken = name in taken or name.startswith(("val_", "test_loss"))
            means[f"logged/{name}" if is_taken else name] = sum(values) / len(values)
        return means

    def _samples(
        self,
        model: Decoder,
        layout: Layout,
        rows: Selection,
        seeds: Sequence[int],
        context: RewardContext,
    ) -> list[Sample]:
        store, numbers = rows.store, rows.numbers.tolist()
        prompts = [store.read(number).ids.tolist() for number in numbers]
        sampling = PolicySampling(self.grpo.temperature, seeds)
        made: list[list[int]] = [[] for _ in prompts]
        limit, vocab_size = self.grpo.max_new_tokens, self.tokenizer.vocab_size
        with layout.generating(model):
            for row, token in generate(model, prompts, limit, sampling, self.stop_ids, vocab_size):
                made[row].append(token)
        answers = [
            self._answer(store, number, prompt, tokens)
            for number, prompt, tokens in zip(numbers, prompts, made, strict=True)
        ]
        scores = zip(*scores_of(self.rewards, answers, context), strict=True)
        extras = map(context.extras_of, range(len(answers)))
        return list(map(Sample, made, sampling.log_probs, map(list, scores), extras))

    def _answer(
        self, store: ExampleStore, number: int, prompt: list[int], tokens: list[int]
    ) -> Answer:
        whole = self.text_of(prompt, tokens)
        # The reasoning's tags may be special tokens themselves, so it is taken off first.
        opening = opening_of(self.tokenizer.decode(prompt[-MARKER_TOKENS:]))
        text, answer = (
            self.tokenizer.control_tokens.sub("", each)
            for each in (whole, after_reasoning(whole, bool(opening)))
        )
        place, told = store.place(number), _told(store, number)
        return Answer(place, told, text, list(tokens), opening + whole, answer)

    def text_of(self, prompt: list[int], tokens: list[int]) -> str:
        """Decoded after the prompt's last tokens, on which a leading space may depend."""
        tokens = tokens[:-1] if tokens[-1] in self.stop_ids else tokens
        decode, before = self.tokenizer.decode, prompt[-CONTEXT_TOKENS:]
        return decode(before + tokens)[len(decode(before)) :]


def _told(store: ExampleStore, number: int) -> dict[str, Any]:
    """A column that only some rows have is None in the others."""
    told = store.columns(number)
    names = (*store.account.used, *store.account.unused)
    absent = {name: None for name in names if name != "prompt"}
    return told | {"row": absent | told["row"]}
