"""Preference tuning: direct preference optimisation (DPO), and IPO, SimPO and ORPO.

Before step 1: files -> `data.examples.preferences` -> `store`; then the reference's pass.
At each step: `PreferenceTuning.batch` -> `next_token_loss` -> `preference_loss`.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker import console
from stoker.config.recipe import DataFacts, complete_tuning_rate
from stoker.config.settings import DataSettings, Settings
from stoker.console import Text, tr
from stoker.data.batches import Batch, Collator, MicroBatch
from stoker.data.examples import audit, packing
from stoker.data.examples.encoding import Encoded
from stoker.data.examples.preferences import PreferenceBuilder, PreferenceShapes
from stoker.data.examples.sets import ExampleSet, Selection
from stoker.data.formats import choose_framing
from stoker.distributed.layout import Layout
from stoker.model.decoder import Decoder
from stoker.objectives.loss import Loss, Score, next_token_loss, sum_losses
from stoker.objectives.objective import Description, Part, Start, score_of_ranks
from stoker.objectives.preference_losses import margin, needs_reference, preference_loss
from stoker.objectives.reference_log_probs import ReferenceLogProbs
from stoker.objectives.tuning import (
    MOST_VALIDATION_TOKENS,
    Tuning,
    default_batch_size,
    in_strides,
    steps_for,
)

EPOCHS = 1
# A pair's targets are summed in three slots: the chosen, the rejected, and what only ORPO's SFT
# term is taken on, which is the prompt.
SLOTS = 3
TIE = 1e-4  # A margin within this is rounding, and counts as half right.


class PreferenceTuning(Tuning):
    builder = PreferenceBuilder
    uses_dropout = False
    first_separator = ""
    shown_metrics = {  # noqa: RUF012
        "reward_accuracy": Text("accuracy", "准确率"),
        "reward_margin": Text("margin", "奖励差"),
    }

    @staticmethod
    def with_format(data: DataSettings) -> DataSettings:
        return choose_framing(data, PreferenceShapes)

    @staticmethod
    def defaults(settings: Settings, facts: DataFacts) -> Settings:
        own = {
            "train.batch_size": default_batch_size(facts.examples),
            "dpo.beta": 2.0 if settings.dpo.loss == "simpo" else 0.1,
            "dpo.sft_weight": 1.0 if settings.dpo.loss == "orpo" else 0.0,
            "eval.tokens": MOST_VALIDATION_TOKENS,
            "monitor.loss_near_zero": True,
        }
        settings = settings.filled(own)
        steps = steps_for(settings, facts, settings.train.batch_size, EPOCHS)
        return complete_tuning_rate(settings.filled({"train.steps": steps}))

    def __init__(self, settings: Settings, examples: ExampleSet, collate: Collator) -> None:
        super().__init__(settings, examples, collate)
        stores = examples.training.store, examples.validation.store
        self.reference = ReferenceLogProbs({store.fingerprint: len(store) for store in stores})
        self._held_out_margins: dict[int, float] = {}

    def batch(self, numbers: range) -> Batch:
        pairs = self._at(numbers)
        return self._batch_of(pairs, normalised_over=pairs)

    def _batch_of(self, pairs: Selection, normalised_over: Selection) -> Batch:
        """A pair stays whole in one micro-batch, where its prompt is computed once."""
        collate, seq_len, store = self.collate, self.settings.train.seq_len, pairs.store
        lengths = pairs.column("length") + pairs.column("targets", 1)
        capacity = collate.micro_batch_size * seq_len
        # The SFT term is a mean over the tokens of the whole step, where the rest is over pairs.
        sft_tokens = normalised_over.column("targets")
        if self.settings.dpo.loss == "orpo":
            sft_tokens = normalised_over.column("length") - 1
        sft_scale = np.array(len(sft_tokens) / sft_tokens.sum(), np.float32)
        micro_batches = []
        for part in packing.own_parts(lengths, capacity, collate, self.settings.data.pack):
            numbers = pairs.numbers[part][:, None] + np.arange(2)
            groups, slots = self._with_slots([[store.read(n) for n in pair] for pair in numbers])
            extras = {
                "numbers": numbers,
                "slots": slots,
                "lengths": store.rows["targets"][numbers],
                "reference": self.reference.values[store.fingerprint][numbers],
                "sft_scale": sft_scale,
            }
            micro_batch = packing.micro_batch(groups, collate, seq_len, may_share=True)
            micro_batches.append(collate.with_extras(micro_batch, extras))
        return Batch(micro_batches, pairs.tokens)

    def _with_slots(
        self, pairs: Sequence[Sequence[Encoded]]
    ) -> tuple[list[packing.Group], np.ndarray]:
        """The examples to pack, and the slot of each of their targets."""
        groups: list[packing.Group] = []
        slots = [np.empty(0, np.int64)]
        for number, (chosen, rejected) in enumerate(pairs):
            is_answer = chosen.loss_mask
            if self.settings.dpo.loss == "orpo":
                chosen = chosen._replace(loss_mask=np.arange(len(is_answer)) > 0)
            slots.append(SLOTS * number + np.where(is_answer[chosen.loss_mask], 0, 2))
            slots.append(np.full(rejected.loss_mask.sum(), SLOTS * number + 1))
            groups.append([chosen, rejected])
        return groups, np.concatenate(slots)

    def weight(self, micro_batch: MicroBatch) -> float:
        return len(micro_batch.extras["numbers"])

    def loss(self, model: Decoder, micro_batch: MicroBatch) -> Loss:
        return self._loss_and_margins(model, micro_batch)[0]

    def _loss_and_margins(self, model: Decoder, micro_batch: MicroBatch) -> tuple[Loss, Tensor]:
        dpo, extras = self.settings.dpo, micro_batch.extras
        log_probs = _log_probs(model, micro_batch)
        answers, lengths = log_probs[:, :2], extras["lengths"]
        losses, rewards = preference_loss(dpo, answers, extras["reference"], lengths)
        sft_loss = -(log_probs[:, 0] + log_probs[:, 2]).sum() * extras["sft_scale"]
        margins = margin(rewards).detach()
        metrics = {
            "reward_accuracy": ((margins > TIE).sum() + (margins >= -TIE).sum()) / 2,
            "reward_margin": margins.sum(),
            "chosen_reward": rewards[:, 0].sum(),
            "rejected_reward": rewards[:, 1].sum(),
            "chosen_nll": -(answers / lengths)[:, 0].sum(),
            "chosen_tokens": lengths[:, 0].sum().float(),
            "rejected_tokens": lengths[:, 1].sum().float(),
        }
        return Loss(losses.sum() + dpo.sft_weight * sft_loss, metrics), margins

    def before_training(self, start: Start) -> None:
        """Takes the reference's pass over those pairs that are to come and have not had it."""
        if not needs_reference(self.settings.dpo):
            return
        world, values = start.layout.world, self.reference.values
        values |= world.from_leader(lambda: self.reference.load(start.folder, start.key))
        if not (wanted := list(self._without_reference(start.upcoming))):
            return
        model, layout = start.first_model().eval(), start.layout
        own: list[tuple[str, np.ndarray, np.ndarray]] = []
        label = tr("The reference's pass", "正在计算参考模型的对数概率")
        with (
            layout.evaluating(model),
            torch.no_grad(),
            console.progress_bar(label, len(wanted)) as show,
        ):
            for done, pairs in enumerate(wanted):
                for each in self._batch_of(pairs, pairs).micro_batches:
                    found = _log_probs(model, each.to(layout.compute.device))[:, :2].cpu().numpy()
                    own.append((pairs.store.fingerprint, each.extras["numbers"].numpy(), found))
                show(done + 1)
        for of_rank in layout.of_data_ranks(own):
            for store, numbers, found in of_rank:
                values[store][numbers] = found
        world.from_leader(lambda: self.reference.save(start.folder, start.key))

    def _without_reference(self, upcoming: range) -> Iterator[Selection]:
        """Batch by batch as they will be trained, so that both passes round alike."""
        size, count = self.settings.train.batch_size, len(self.examples.training)
        missing = {name: np.isnan(values) for name, values in self.reference.values.items()}
        # Two epochs' worth holds one whole epoch.
        steps = (self._at(range(n, n + size)) for n in upcoming[: 2 * count : size])
        for pairs in itertools.chain(steps, in_strides(self.validation, self.collate)):
            is_missing = missing[pairs.store.fingerprint]
            if len(pairs := pairs[is_missing[pairs.numbers]]):
                is_missing[pairs.numbers] = False
                yield pairs

    def validate(self, model: Decoder, layout: Layout, part: Part, done: int) -> Score | None:
        if part != "validation":
            return None
        margins: dict[int, float] = {}

        def noting_margins(model: Decoder, micro_batch: MicroBatch) -> Loss:
            loss, own = self._loss_and_margins(model, micro_batch)
            margins.update(
                zip(micro_batch.extras["numbers"][:, 0].tolist(), own.tolist(), strict=True)
            )
            return loss

        pairs = self.validation
        batches = (self._batch_of(some, pairs) for some in in_strides(pairs, self.collate))
        with layout.evaluating(model):
            own = sum_losses(model, batches, self.tokenizer, noting_margins, self.weight)
        self._held_out_margins = {
            n: m for each in layout.of_data_ranks(margins) for n, m in each.items()
        }
        return score_of_ranks(own | {"text_bytes": 0}, layout)

    def ranked_samples(self) -> list[dict[str, Any]]:
        """The held-out pairs on which the model agrees most, and least, with the data."""
        margins, store, decode = (
            self._held_out_margins,
            self.validation.store,
            self.tokenizer.decode,
        )
        stop_ids = self.examples.encoder.template.stop_ids

        def answer(ids: list[int]) -> str:
            return decode(ids[:-1] if ids[-1] in stop_ids else ids)

        ranked = sorted(margins, key=lambda number: (-margins[number], number))
        samples = []
        for rank, number in zip(("best", "worst"), ranked[:1] + ranked[1:][-1:], strict=False):
            (prompt, chosen), (_, rejected) = (
                store.read(number + n).prompt_and_answer() for n in (0, 1)
            )
            texts = {"prompt": decode(prompt), "text": answer(chosen), "rejected": answer(rejected)}
            samples.append(
                {"rank": rank, "score": margins[number], "row": store.place(number), **texts}
            )
        return samples

    def describe(self) -> Description:
        audit.show(self.examples)
        train, dpo, training = self.settings.train, self.settings.dpo, self.examples.training
        epochs = train.steps * train.batch_size / len(training)
        checked, held_out = len(self.validation), len(self.examples.validation)
        tokens = console.count(training.tokens)
        normal = tr(
            "the loss starts at ln 2 = 0.693, and the accuracy at 0.5; 0.6 to 0.8 held out is "
            "usual",
            "损失起初为 ln 2 = 0.693，准确率起初为 0.5；验证集准确率通常可达 0.6 到 0.8",
        )
        notes = list(self._notes(epochs))
        if dpo.loss == "orpo" and not dpo.sft_weight:
            notes.append(
                tr(
                    "ORPO is meant to have dpo.sft_weight 1, and it is 0.",
                    "ORPO 的 dpo.sft_weight 应为 1，现在是 0。",
                )
            )
        return Description(
            data=tr(
                f"{len(training):,} pairs of {tokens} tokens; validation on {checked:,} of "
                f"{held_out:,}",
                f"{len(training):,} 对样本，共 {tokens} 个 token；"
                f"用 {held_out:,} 对中的 {checked:,} 对验证",
            ),
            run=tr(
                f"{train.steps:,} steps of {train.batch_size} pairs, {dpo.loss} loss with beta "
                f"{dpo.beta:g}: {epochs:.2g} epochs",
                f"{train.steps:,} 步，每步 {train.batch_size} 对，{dpo.loss} 损失，beta 为 "
                f"{dpo.beta:g}：{epochs:.2g} 轮",
            ),
            notes=notes,
            normal=normal if dpo.loss == "sigmoid" and not dpo.sft_weight else "",
        )

    def describe_score(self, score: Score, loss_before: float | None) -> str:
        accuracy, gap = score.metrics["reward_accuracy"], score.metrics["reward_margin"]
        return tr(
            f"validation loss {score.loss:.3f}, reward accuracy {accuracy:.2f} on "
            f"{score.tokens:,} pairs, margin {gap:.3f}",
            f"验证损失 {score.loss:.3f}，{score.tokens:,} 对样本上的奖励准确率 {accuracy:.2f}，"
            f"奖励差 {gap:.3f}",
        )

    def baselines(self) -> dict[str, float]:
        return {}


def _log_probs(model: Decoder, micro_batch: MicroBatch) -> Tensor:
    """[pairs, SLOTS]"""
    nats, extras = next_token_loss(model, micro_batch, per_token=True), micro_batch.extras
    sums = nats.new_zeros(SLOTS * len(extras["numbers"]))
    return sums.index_add(0, extras["slots"], -nats).view(-1, SLOTS)
