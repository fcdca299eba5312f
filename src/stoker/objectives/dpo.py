"""Preference tuning: direct preference optimisation (DPO), and IPO, SimPO and ORPO.

The losses are in `preference_loss`. The reference model is the base model, so its log-probabilities
are computed once before the first step, and no second model is kept in memory.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stoker import console
from stoker.config.settings import DataSettings, DpoSettings, Settings
from stoker.data.batches import Batch, Collator, MicroBatch
from stoker.data.examples import audit, packing
from stoker.data.examples.encoding import Encoded
from stoker.data.examples.preferences import PreferenceBuilder, PreferenceShapes
from stoker.data.examples.sets import ExampleSet, Selection
from stoker.data.prompt_format import choose_format_of
from stoker.distributed.parallelism import Parallelism
from stoker.i18n import Message, tr
from stoker.models.causal_lm import CausalLM
from stoker.objectives.loss import Loss, Score, score_over_ranks, sum_losses
from stoker.objectives.objective import Description, Split, TrainingStart
from stoker.objectives.tuning import Tuning, in_chunks
from stoker.recipe.objectives import dpo_defaults
from stoker.runs.folder import ReferenceLogProbs

# The log-probabilities of a pair's tokens are summed into three slots: one for each answer, and one
# for the prompt, which only ORPO's SFT term trains on.
CHOSEN, REJECTED, PROMPT = range(3)
SLOTS = 3
TIE_MARGIN = 1e-4  # A smaller margin is rounding error, and counts as half right.
MAX_LOG_PROB = -1e-7  # Above this, fp32 cannot tell the probability from 1.


class DPO(Tuning):
    builder = PreferenceBuilder
    defaults = staticmethod(dpo_defaults)
    uses_dropout = False
    default_separator = ""
    progress_metrics = {  # noqa: RUF012
        "reward_accuracy": Message("accuracy"),
        "reward_margin": Message("margin"),
    }

    @staticmethod
    def with_format(data: DataSettings) -> DataSettings:
        return choose_format_of(data, PreferenceShapes)

    def __init__(self, settings: Settings, examples: ExampleSet, collate: Collator) -> None:
        super().__init__(settings, examples, collate)
        stores = examples.training.store, examples.validation.store
        self.reference = ReferenceLogProbs({store.fingerprint: len(store) for store in stores})
        # Keyed by the index of the pair's chosen answer in the store.
        self._validation_margins: dict[int, float] = {}

    def batch(self, indices: range) -> Batch:
        pairs = self.examples_at(indices)
        return self._collate_pairs(pairs, normalised_over=pairs)

    def _collate_pairs(self, pairs: Selection, normalised_over: Selection) -> Batch:
        """A pair stays whole in one micro-batch, where its prompt is computed once.

        The SFT term is averaged over `normalised_over`: the step's pairs, or the validation set.
        """
        collate, seq_len, store = self.collate, self.settings.train.seq_len, pairs.store
        # prompt + chosen answer, plus the rejected answer
        lengths = pairs.column("length") + pairs.column("targets", 1)
        capacity = collate.micro_batch_size * seq_len
        # The loop divides the loss by the pair count. `sft_scale` makes the SFT term a token mean.
        sft_tokens = normalised_over.column("targets")
        if self.settings.dpo.loss == "orpo":
            sft_tokens = normalised_over.column("length") - 1
        sft_scale = np.array(len(sft_tokens) / sft_tokens.sum(), np.float32)
        micro_batches = []
        for part in packing.rank_micro_batches(lengths, capacity, collate, self.settings.data.pack):
            # In the store, each rejected answer follows its chosen one.
            in_store = pairs.numbers[part][:, None] + np.arange(2)
            groups, slots = self._with_slots([[store.read(n) for n in pair] for pair in in_store])
            extras = {
                "numbers": in_store,  # [pairs, 2]: each answer's index in the store
                "slots": slots,  # [targets]
                "lengths": store.rows["targets"][in_store],  # [pairs, 2]
                "reference": self.reference.values[store.fingerprint][in_store],  # [pairs, 2]
                "sft_scale": sft_scale,
            }
            micro_batch = packing.micro_batch(groups, collate, seq_len, share_prefix=True)
            micro_batches.append(collate.with_extras(micro_batch, extras))
        return Batch(micro_batches, pairs.tokens)

    def _with_slots(
        self, pairs: Sequence[Sequence[Encoded]]
    ) -> tuple[list[packing.Group], np.ndarray]:
        """Returns the examples to pack, and the slot that each of their targets is summed into."""
        groups: list[packing.Group] = []
        slots = [np.empty(0, np.int64)]
        for index, (chosen, rejected) in enumerate(pairs):
            is_answer = chosen.loss_mask
            if self.settings.dpo.loss == "orpo":
                chosen = chosen._replace(loss_mask=np.arange(len(is_answer)) > 0)
            slots.append(SLOTS * index + np.where(is_answer[chosen.loss_mask], CHOSEN, PROMPT))
            slots.append(np.full(rejected.loss_mask.sum(), SLOTS * index + REJECTED))
            groups.append([chosen, rejected])
        return groups, np.concatenate(slots)

    def weight(self, micro_batch: MicroBatch) -> float:
        """The loss is a mean over pairs."""
        return len(micro_batch.extras["numbers"])

    def loss(self, model: CausalLM, micro_batch: MicroBatch) -> Loss:
        return self._loss_and_margins(model, micro_batch)[0]

    def _loss_and_margins(self, model: CausalLM, micro_batch: MicroBatch) -> tuple[Loss, Tensor]:
        dpo, extras = self.settings.dpo, micro_batch.extras
        log_probs = _summed_log_probs(model, micro_batch)  # [pairs, SLOTS]
        answer_log_probs, lengths = log_probs[:, :PROMPT], extras["lengths"]  # [pairs, 2]
        losses, rewards = preference_loss(dpo, answer_log_probs, extras["reference"], lengths)
        sft_loss = -(log_probs[:, CHOSEN] + log_probs[:, PROMPT]).sum() * extras["sft_scale"]
        margins = margin(rewards).detach()  # [pairs]
        metrics = {
            "reward_accuracy": ((margins > TIE_MARGIN).sum() + (margins >= -TIE_MARGIN).sum()) / 2,
            "reward_margin": margins.sum(),
            "chosen_reward": rewards[:, CHOSEN].sum(),
            "rejected_reward": rewards[:, REJECTED].sum(),
            "chosen_nll": -(answer_log_probs / lengths)[:, CHOSEN].sum(),
            "chosen_tokens": lengths[:, CHOSEN].sum().float(),
            "rejected_tokens": lengths[:, REJECTED].sum().float(),
        }
        return Loss(losses.sum() + dpo.sft_weight * sft_loss, metrics), margins

    def before_training(self, start: TrainingStart) -> None:
        """Computes the reference log-probabilities that the run needs and has not yet saved."""
        if self.settings.dpo.loss not in ("sigmoid", "ipo"):  # SimPO and ORPO have no reference.
            return
        parallelism, reference = start.parallelism, self.reference
        reference.values |= parallelism.world.run_on_rank0(lambda: reference.load(start.run))
        batches = list(self._without_reference(start.remaining_indices))
        if not batches:
            return
        model = start.initial_model().eval()
        local_results: list[tuple[str, np.ndarray, np.ndarray]] = []
        label = tr("Computing reference log-probabilities")
        with (
            parallelism.evaluating(model),
            torch.no_grad(),
            console.progress_bar(label, len(batches)) as show_progress,
        ):
            for done, pairs in enumerate(batches, 1):
                for micro_batch in self._collate_pairs(pairs, pairs).micro_batches:
                    sums = _summed_log_probs(model, micro_batch.to(parallelism.compute.device))
                    log_probs = sums[:, :PROMPT].cpu().numpy()  # [pairs, 2]
                    in_store = micro_batch.extras["numbers"].numpy()
                    local_results.append((pairs.store.fingerprint, in_store, log_probs))
                show_progress(done)
        for rank_results in parallelism.all_gather_dp(local_results):
            for fingerprint, in_store, log_probs in rank_results:
                reference.values[fingerprint][in_store] = log_probs
        parallelism.world.run_on_rank0(lambda: reference.save(start.run))

    def _without_reference(self, indices: range) -> Iterator[Selection]:
        """Yields the pairs that lack reference log-probabilities, batched as in training.

        The same batches give the same rounding, so that margins start near 0.
        """
        batch_size, pair_count = self.settings.train.batch_size, len(self.examples.training)
        missing = {name: np.isnan(values) for name, values in self.reference.values.items()}
        # Any stretch of two epochs contains a whole epoch, and so every pair.
        starts = indices[: 2 * pair_count : batch_size]
        training = (self.examples_at(range(n, n + batch_size)) for n in starts)
        for pairs in itertools.chain(training, in_chunks(self.validation, self.collate)):
            is_missing = missing[pairs.store.fingerprint]
            new_pairs = pairs[is_missing[pairs.numbers]]
            if len(new_pairs):
                is_missing[new_pairs.numbers] = False
                yield new_pairs

    def validate(
        self, model: CausalLM, parallelism: Parallelism, split: Split, eval_index: int
    ) -> Score | None:
        """Also keeps each pair's margin, for `ranked_samples`."""
        if split != "validation":
            return None
        local_margins: dict[int, float] = {}

        def loss_keeping_margins(model: CausalLM, micro_batch: MicroBatch) -> Loss:
            loss, margins = self._loss_and_margins(model, micro_batch)
            in_store = micro_batch.extras["numbers"][:, CHOSEN]
            local_margins.update(zip(in_store.tolist(), margins.tolist(), strict=True))
            return loss

        pairs = self.validation
        batches = (self._collate_pairs(chunk, pairs) for chunk in in_chunks(pairs, self.collate))
        with parallelism.evaluating(model):
            sums = sum_losses(model, batches, self.tokenizer, loss_keeping_margins, self.weight)
        self._validation_margins = {}
        for rank_margins in parallelism.all_gather_dp(local_margins):
            self._validation_margins |= rank_margins
        return score_over_ranks(sums | {"text_bytes": 0}, parallelism)  # so bpb is None

    def ranked_samples(self) -> list[dict[str, Any]]:
        """Returns the validation pairs with the largest and the smallest margin."""
        margins, store = self._validation_margins, self.validation.store
        stop_ids = self.examples.encoder.template.stop_ids

        def answer_text(ids: list[int]) -> str:
            return self.tokenizer.decode(ids[:-1] if ids[-1] in stop_ids else ids)

        ranked = sorted(margins, key=lambda number: (-margins[number], number))
        extremes = [ranked[0], ranked[-1]] if len(ranked) > 1 else ranked
        samples = []
        for rank, number in zip(("best", "worst"), extremes, strict=False):
            prompt, chosen = store.read(number).prompt_and_answer()
            _, rejected = store.read(number + 1).prompt_and_answer()
            sample = {
                "rank": rank,
                "score": margins[number],
                "row": store.place(number),
                "prompt": self.tokenizer.decode(prompt),
                "text": answer_text(chosen),
                "rejected": answer_text(rejected),
            }
            samples.append(sample)
        return samples

    def describe(self) -> Description:
        audit.show(self.examples)
        train, dpo, training = self.settings.train, self.settings.dpo, self.examples.training
        epochs = self.epochs()
        expected_loss = tr(
            "the loss starts at ln 2 = 0.693, and the accuracy at 0.5; a validation accuracy of "
            "0.6 to 0.8 is typical"
        )
        notes = list(self.notes())
        if dpo.loss == "orpo" and not dpo.sft_weight:
            notes.append(tr("ORPO is meant to have dpo.sft_weight 1, and it is 0."))
        return Description(
            data=tr(
                "{pairs:,} pairs of {tokens} tokens; validation on {used:,} of {held_out:,}",
                pairs=len(training),
                tokens=console.count(training.tokens),
                used=len(self.validation),
                held_out=len(self.examples.validation),
            ),
            run=tr(
                "{steps:,} steps of {batch_size} pairs, {loss} loss with beta {beta:g}: "
                "{epochs:.2g} epochs",
                steps=train.steps,
                batch_size=train.batch_size,
                loss=dpo.loss,
                beta=dpo.beta,
                epochs=epochs,
            ),
            notes=notes,
            expected_loss=expected_loss if dpo.loss == "sigmoid" and not dpo.sft_weight else "",
        )

    def describe_score(self, score: Score, initial_loss: float | None) -> str:
        return tr(
            "validation loss {loss:.3f}, reward accuracy {accuracy:.2f} on {pairs:,} pairs, "
            "margin {margin:.3f}",
            loss=score.loss,
            accuracy=score.metrics["reward_accuracy"],
            pairs=score.tokens,
            margin=score.metrics["reward_margin"],
        )

    def baselines(self) -> dict[str, float]:
        return {}


def _summed_log_probs(model: CausalLM, micro_batch: MicroBatch) -> Tensor:
    """Runs the forward pass, and sums the targets' log-probabilities into [pairs, SLOTS]."""
    token_losses = model.next_token_loss(micro_batch, per_token=True)  # [targets]
    sums = token_losses.new_zeros(SLOTS * len(micro_batch.extras["numbers"]))
    return sums.index_add(0, micro_batch.extras["slots"], -token_losses).view(-1, SLOTS)


def preference_loss(
    dpo: DpoSettings, log_probs: Tensor, reference: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each pair's loss, [pairs], and each answer's implicit reward, [pairs, 2].

    The inputs are [pairs, 2], for the chosen and the rejected answer: its summed log-probability
    under the model and under the reference model, and its length in tokens.
    """
    if dpo.loss == "sigmoid":  # DPO: Rafailov et al., 2023
        rewards = dpo.beta * (log_probs - reference)
        return -F.logsigmoid(margin(rewards)), rewards
    if dpo.loss == "ipo":  # Azar et al., 2023, on means over tokens as in TRL
        log_ratios = log_probs - reference
        return (margin(log_ratios / lengths) - 1 / (2 * dpo.beta)) ** 2, dpo.beta * log_ratios
    mean_log_probs = log_probs / lengths
    rewards = dpo.beta * mean_log_probs
    if dpo.loss == "simpo":  # Meng et al., 2024
        return -F.logsigmoid(margin(rewards) - dpo.gamma), rewards
    # ORPO: Hong et al., 2024
    log_odds = mean_log_probs - torch.log(-torch.expm1(mean_log_probs.clamp(max=MAX_LOG_PROB)))
    return -dpo.beta * F.logsigmoid(margin(log_odds)), rewards


def margin(scores: Tensor) -> Tensor:
    return scores[:, CHOSEN] - scores[:, REJECTED]  # [pairs, 2] -> [pairs]
