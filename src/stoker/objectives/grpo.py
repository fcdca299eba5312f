"""Reinforcement learning by group relative policy optimisation (GRPO; Shao et al., 2024).

Before step 1: files -> `data.examples.prompts` -> `store`.
At each step: `rollouts` samples and scores -> `roll_out` packs the answers -> `policy_loss`.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker import console
from stoker.config.recipe import DataFacts, complete_tuning_rate
from stoker.config.settings import DataSettings, GrpoSettings, Settings
from stoker.console import Text, tr
from stoker.data.batches import Batch, Collator, MicroBatch
from stoker.data.cache import Cache
from stoker.data.examples import audit, packing
from stoker.data.examples.encoding import Encoded
from stoker.data.examples.prompts import PromptBuilder, PromptShapes, answer_room
from stoker.data.examples.sets import ExampleSet, Selection
from stoker.data.formats import choose_framing
from stoker.data.shuffle import derive_seed
from stoker.data.tokenizer.base import Tokenizer
from stoker.distributed.launcher import launched_rank, local_rank
from stoker.distributed.layout import Layout
from stoker.errors import StokerError
from stoker.model.decoder import Decoder
from stoker.model.lora import adapters_off
from stoker.objectives.builtin_rewards import Checker, key_texts
from stoker.objectives.loss import Loss, Score, next_token_loss
from stoker.objectives.objective import Description, Part, Start
from stoker.objectives.rewards import Reward, load_rewards
from stoker.objectives.rollouts import Rollout, Sample, Sampler
from stoker.objectives.trl_arguments import TrainerState
from stoker.objectives.tuning import Tuning, default_batch_size, steps_for

FEWEST_DEFAULT_STEPS = 100
ROUNDING = 2e-5  # of a log-probability in fp32
MOST_VALIDATION_TOKENS = 1 << 15  # of prompts; sampling is slow
VALIDATION_SAMPLES = 256  # A few held-out prompts are each answered several times, up to this.
SHOWN_KEY_CHARS = 80
VALIDATION_METRICS = ("reward", "completion_tokens", "cut_answers")


@dataclass
class PromptSet(ExampleSet):
    rewards: Sequence[Reward]
    answer_room: int

    def facts(self) -> DataFacts:
        """As if every answer were as long as it may be."""
        facts, room = super().facts(), self.answer_room
        return replace(
            facts,
            training_tokens=self.training.tokens + room * len(self.training),
            validation_tokens=self.validation.tokens + room * len(self.validation),
        )


class _Trained(NamedTuple):
    """A sample that has something to teach."""

    sample: Sample
    advantage: float


class GroupPolicyOptimization(Tuning):
    builder = PromptBuilder
    uses_dropout = False
    first_separator = ""
    shown_metrics = {  # noqa: RUF012
        "reward": Text("reward", "奖励"),
        "completion_tokens": Text("length", "长度"),
    }

    @staticmethod
    def with_format(data: DataSettings) -> DataSettings:
        return choose_framing(data, PromptShapes)

    @classmethod
    def wanted_seq_len(cls, draft: Settings, tokenizer: Tokenizer) -> int:
        spare = draft.grpo.max_new_tokens or answer_room(draft)
        return cls._holding_most_rows(draft, tokenizer, spare)

    @classmethod
    def open_data(cls, draft: Settings, tokenizer: Tokenizer | None, cache: Cache) -> PromptSet:
        rewards = load_rewards(draft.grpo)
        examples = cls._examples(draft, tokenizer, cache)
        for reward in rewards:
            if reward.checker:
                _check_keys(reward.name, reward.checker, examples)
        return PromptSet(**vars(examples), rewards=rewards, answer_room=answer_room(draft))

    @classmethod
    def estimate_data(cls, draft: Settings, tokenizer: Tokenizer | None) -> DataFacts:
        facts = super().estimate_data(draft, tokenizer)
        tokens = facts.training_tokens + answer_room(draft) * facts.examples
        return replace(facts, training_tokens=tokens, is_estimate=True)

    @staticmethod
    def defaults(settings: Settings, facts: DataFacts) -> Settings:
        grpo, train = settings.grpo, settings.train
        own = {
            "train.batch_size": default_batch_size(facts.examples) * grpo.group_size,
            "grpo.max_new_tokens": answer_room(settings),
            "grpo.clip_high": grpo.clip,
            "eval.tokens": MOST_VALIDATION_TOKENS,
            "monitor.loss_near_zero": True,
        }
        settings = settings.filled(own)
        rows = _prompts_a_step(settings) / grpo.iterations
        rows *= grpo.group_size * grpo.iterations if train.tokens else 1
        steps = steps_for(settings, facts, rows, usual_epochs=1)
        steps = steps if train.tokens or train.epochs else max(steps, FEWEST_DEFAULT_STEPS)
        return complete_tuning_rate(settings.filled({"train.steps": steps}))

    def __init__(self, settings: Settings, examples: PromptSet, collate: Collator) -> None:
        super().__init__(settings, examples, collate)
        self.sampler = Sampler(settings.grpo, examples, examples.rewards)
        self._reference: Callable[[Decoder], Any] = adapters_off
        self._rollout: Rollout | None = None  # the latest
        self._round, self._answers, self._cut = -1, 0, 0

    def before_training(self, start: Start) -> None:
        settings = self.settings
        self.sampler.trainer_state = TrainerState(
            max_steps=settings.train.steps,
            num_train_epochs=math.ceil(self._epochs(settings.train.steps)),
            train_batch_size=settings.train.batch_size,
            logging_steps=settings.log.every,
            eval_steps=settings.eval.every,
            save_steps=settings.checkpoint.every,
            is_world_process_zero=launched_rank() == 0,
            is_local_process_zero=local_rank() == 0,
            metrics_file=start.folder / "metrics.jsonl",
        )
        if self.settings.grpo.beta and not self.settings.lora.rank:
            frozen = start.frozen_copy()
            self._reference = lambda model: contextlib.nullcontext(frozen)

    def follow(self, step: int, tokens: int) -> None:
        state = self.sampler.trainer_state
        state.global_step, state.num_input_tokens_seen = step, tokens
        state.epoch = self._epochs(step)

    def _epochs(self, steps: int) -> float:
        rounds = math.ceil(steps / self.settings.grpo.iterations)
        return rounds * _prompts_a_step(self.settings) / len(self.examples.training)

    def batches_an_epoch(self) -> float:
        return math.inf  # Each time, a prompt gets new answers.

    def _round_of(self, numbers: range) -> int:
        """`grpo.iterations` batches in a row learn from the same samples."""
        return numbers.start // len(numbers) // self.settings.grpo.iterations

    def _prompts_of(self, round_number: int) -> Selection:
        count = _prompts_a_step(self.settings)
        places = range(round_number * count, (round_number + 1) * count)
        return self.examples.training.shuffled(places, self.settings.train.seed)

    def _at(self, numbers: range) -> Selection:
        return self._prompts_of(self._round_of(numbers))

    def batch(self, numbers: range) -> Batch:
        return Batch([])  # All of it depends on the weights.

    def roll_out(self, batch: Batch, model: Decoder, layout: Layout) -> Batch:
        grpo, number = self.settings.grpo, self._round_of(batch.numbers)
        if self._rollout is None or number != self._round:
            seed = derive_seed(self.settings.train.seed, "rollout", number)
            prompts = self._prompts_of(number)
            self._rollout = self.sampler.roll_out(model, layout, prompts, grpo.group_size, seed)
            self._round = number
            self._answers += len(self._rollout.samples)
            self._cut += self._rollout.cut
        rollout = self._rollout
        micro_batches = self._micro_batches(rollout)
        if grpo.beta:
            with torch.no_grad(), self._reference(model) as reference, layout.evaluating(reference):
                micro_batches = [self._with_reference(reference, each) for each in micro_batches]
        tokens = rollout.prompts.tokens * grpo.group_size + rollout.answer_tokens
        return Batch(micro_batches, tokens, batch.numbers, {**rollout.logged, **rollout.metrics()})

    def _micro_batches(self, rollout: Rollout) -> list[MicroBatch]:
        """A sample with no advantage has no gradient, but for the KL term's. It is only counted."""
        seq_len, store = self.settings.train.seq_len, rollout.prompts.store
        capacity = self.collate.micro_batch_size * seq_len
        units: list[tuple[np.ndarray, list[_Trained]]] = []
        for number, group, advantages in zip(
            rollout.prompts.numbers, rollout.groups, rollout.advantages().tolist(), strict=True
        ):
            prompt, room = store.read(number).ids, 0
            for each in map(_Trained, group, advantages):
                if not (each.advantage or self.settings.grpo.beta):
                    continue
                if len(each.sample.tokens) > room:  # A large group goes in several parts.
                    units.append((prompt, []))
                    room = capacity - len(prompt)
                units[-1][1].append(each)
                room -= len(each.sample.tokens)
        answers = np.array([sum(len(each.sample.tokens) for each in part) for _, part in units])
        lengths = answers + [len(prompt) for prompt, _ in units]
        parts = packing.own_parts(lengths, capacity, self.collate, self.settings.data.pack)
        stands_for = rollout.answer_tokens / max(answers.sum(), 1)
        return [self._micro_batch([units[at] for at in part], stands_for) for part in parts]

    def _micro_batch(
        self, units: Sequence[tuple[np.ndarray, Sequence[_Trained]]], stands_for: float
    ) -> MicroBatch:
        groups = [[_joined(prompt, each.sample.tokens) for each in part] for prompt, part in units]
        trained = [each for _, part in units for each in part]
        lengths = np.array([len(each.sample.tokens) for each in trained], int)
        extras = {
            "advantages": np.array([each.advantage for each in trained], np.float32).repeat(
                lengths
            ),
            "sampled": np.array([p for each in trained for p in each.sample.log_probs], np.float32),
            "weight": np.array(lengths.sum() * stands_for, np.float32),
        }
        seq_len = self.settings.train.seq_len
        micro_batch = packing.micro_batch(groups, self.collate, seq_len, may_share=True)
        return self.collate.with_extras(micro_batch, extras)

    def _with_reference(self, reference: Decoder, micro_batch: MicroBatch) -> MicroBatch:
        log_probs = self._log_probs(reference, micro_batch.to(reference.head.weight.device))
        return micro_batch._replace(extras={**micro_batch.extras, "reference": log_probs})

    def _log_probs(self, model: Decoder, micro_batch: MicroBatch) -> Tensor:
        return -next_token_loss(model, micro_batch, True, self.settings.grpo.temperature)

    def trial_micro_batch(self, numbers: range) -> MicroBatch:
        """Two made-up answers to a prompt, which are its own end, forwards and backwards."""
        prompts = self._at(numbers)
        ids = prompts.store.read(prompts.numbers[0]).ids
        tokens = ids[-self.settings.grpo.max_new_tokens :].tolist()
        both = [_Trained(Sample(tokens[::way], [], []), way) for way in (1, -1)]
        micro_batch = self._micro_batch([(ids, both)], stands_for=1)
        return micro_batch._replace(
            extras={k: v for k, v in micro_batch.extras.items() if k != "sampled"}
        )

    def weight(self, micro_batch: MicroBatch) -> float:
        """Every answer token of the step counts the same, as in DAPO."""
        return micro_batch.extras["weight"].item()

    def loss(self, model: Decoder, micro_batch: MicroBatch) -> Loss:
        log_probs, extras = self._log_probs(model, micro_batch), micro_batch.extras
        sampled = extras.get("sampled", log_probs.detach())
        return policy_loss(
            self.settings.grpo, log_probs, sampled, extras["advantages"], extras.get("reference")
        )

    def validate(self, model: Decoder, layout: Layout, part: Part, done: int) -> Score | None:
        """Always by the same seeds. The loss is minus the reward, so that lower is better."""
        if part != "validation" or not (count := len(self.validation)):
            return None
        size = max(min(VALIDATION_SAMPLES // count, self.settings.grpo.group_size), 1)
        seed = derive_seed(self.settings.train.seed, "validation")
        rollout = self.sampler.roll_out(model, layout, self.validation, size, seed)
        metrics = {
            n: v for n, v in rollout.metrics().items() if n.split("/")[0] in VALIDATION_METRICS
        }
        return Score(0.0 - metrics["reward"], None, count, {**rollout.logged, **metrics})

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"answers": self._answers, "cut": self._cut}
        if self._rollout and self.settings.grpo.iterations > 1:
            # The weights that drew them are gone, so a resume could not draw them again.
            groups = [[list(sample) for sample in group] for group in self._rollout.groups]
            state |= {"round": self._round, "groups": groups, "logged": self._rollout.logged}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._answers, self._cut = state.get("answers", 0), state.get("cut", 0)
        self._round, self._rollout = state.get("round", -1), None
        if "groups" in state:
            groups = [[Sample(*sample) for sample in group] for group in state["groups"]]
            prompts = self._prompts_of(self._round)
            self._rollout = Rollout(prompts, groups, self.sampler, state.get("logged", {}))

    def ranked_samples(self) -> list[dict[str, Any]]:
        return self._rollout.best_and_worst() if self._rollout else []

    def describe(self) -> Description:
        audit.show(self.examples)
        train, grpo, count = self.settings.train, self.settings.grpo, len(self.examples.training)
        prompts = _prompts_a_step(self.settings)
        epochs = self._epochs(train.steps)
        checked, held_out = len(self.validation), len(self.examples.validation)
        rewards = " + ".join(
            each.name if each.weight == 1 else f"{each.weight:g} x {each.name}"
            for each in self.sampler.rewards
        )
        return Description(
            data=tr(
                f"{count:,} prompts, rewarded by {rewards}; validation on {checked:,} of "
                f"{held_out:,}",
                f"{count:,} 条提示，奖励为 {rewards}；用 {held_out:,} 条中的 {checked:,} 条验证",
            ),
            run=tr(
                f"{train.steps:,} steps of {prompts} prompts x {grpo.group_size} answers of at "
                f"most {grpo.max_new_tokens:,} tokens: {epochs:.2g} epochs",
                f"{train.steps:,} 步，每步 {prompts} 条提示 x {grpo.group_size} 个回答，"
                f"每个回答至多 {grpo.max_new_tokens:,} 个 token：{epochs:.2g} 轮",
            ),
            notes=list(self._notes(epochs=0)),  # Each time, a prompt gets new answers.
            normal=tr(
                "the loss stays near 0; it is the reward that should rise",
                "损失会一直在 0 附近；应当上升的是奖励",
            ),
        )

    def describe_score(self, score: Score, loss_before: float | None) -> str:
        reward, length, cut = (score.metrics[name] for name in VALIDATION_METRICS)
        first = "" if loss_before is None else f"{0.0 - loss_before:.3f}"
        first = first and tr(f" ({first} at first)", f"（起初为 {first}）")
        return tr(
            f"validation reward {reward:.3f}{first}; answers of {length:.0f} tokens, {cut:.0%} cut",
            f"验证奖励 {reward:.3f}{first}；回答平均 {length:.0f} 个 token，{cut:.0%} 被截断",
        )

    def summary(self) -> str:
        limit = self.settings.grpo.max_new_tokens
        return tr(
            f"{self._cut:,} of {self._answers:,} answers were cut at {limit:,} tokens.",
            f"{self._answers:,} 个回答中有 {self._cut:,} 个在 {limit:,} 个 token 处被截断。",
        )

    def baselines(self) -> dict[str, float]:
        return {}


def policy_loss(
    grpo: GrpoSettings,
    log_probs: Tensor,
    sampled: Tensor,
    advantages: Tensor,
    reference: Tensor | None,
) -> Loss:
    """PPO's clipped objective, summed. Each tensor has one value for each answer token."""
    ratios = (log_probs - sampled).exp()
    clipped = ratios.clamp(1 - grpo.clip, 1 + grpo.clip_high)
    gains = torch.minimum(ratios * advantages, clipped * advantages)
    metrics = {"clipped_tokens": (gains < ratios * advantages).sum().float()}
    if reference is None:
        return Loss(-gains.sum(), metrics)
    gaps = reference - log_probs
    # Until a reward has moved the model, an optimizer would scale rounding up into whole steps.
    gaps = gaps.masked_fill(gaps.abs() < ROUNDING, 0)
    # Schulman's estimate of the KL divergence. With the ratio, its gradient is unbiased too.
    divergence = ((gaps.expm1() - gaps) * ratios).sum()
    return Loss(grpo.beta * divergence - gains.sum(), metrics | {"kl": divergence})


def _prompts_a_step(settings: Settings) -> int:
    """`train.batch_size` counts answers, and is rounded up to whole groups."""
    return -(-settings.train.batch_size // settings.grpo.group_size)


def _joined(prompt: np.ndarray, answer: list[int]) -> Encoded:
    ids = np.append(prompt, answer)
    return Encoded(ids, np.arange(len(ids)) >= len(prompt))


def _check_keys(name: str, checker: Checker, examples: ExampleSet) -> None:
    """Each row's own key must earn the reward, or else no answer could."""
    stores = {
        each.store.fingerprint: each.store for each in (examples.training, examples.validation)
    }.values()
    keys = [[key_texts(store.columns(n)["answer"]) for n in range(len(store))] for store in stores]
    places: dict[str, str] = {}
    for store, of_rows in zip(stores, keys, strict=True):
        for number, texts in enumerate(of_rows):
            places |= {text: store.place(number) for text in texts if text not in places}
    unusable = checker.prepare(places)
    for store, of_rows in zip(stores, keys, strict=True):
        if not (bare := [n for n, texts in enumerate(of_rows) if unusable.issuperset(texts)]):
            continue
        rows = f"{len(bare):,} / {len(store):,}"
        key = repr(store.columns(bare[0])["answer"])[:SHOWN_KEY_CHARS]
        first = f"{store.file_names[0]}, {store.place(bare[0])}: {key}"
        if len(bare) == len(store):
            raise StokerError(
                f"The reward {name} finds no right answer in any row ({first}). "
                "Name the column that holds it with --data.target."
            )
        console.note(
            tr(
                f"The reward {name} finds no right answer in {rows} rows, and does not score "
                f"them. The first is {first}.",
                f"奖励 {name} 在 {rows} 行中找不到标准答案，这些行不由它评分。第一行是 {first}。",
            )
        )
