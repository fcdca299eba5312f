"""The defaults that all objectives share. None of them depends on the number of devices."""

import math
from dataclasses import dataclass, replace

from stoker.config.presets import complete_model, preset_of
from stoker.config.settings import ModelSettings, Settings, fill
from stoker.errors import StokerError

MAX_EPOCHS = 4  # Repeats up to here are nearly as good as new text: Muennighoff et al., 2023
FULL_RATE_BATCH_TOKENS = 1 << 17
LONGEST_DEFAULT_SEQUENCE = 2048  # for a pretrained model, whose context may be a hundred times that
NARROW_WIDTH, MOST_NARROW_BOOST = 256, 2.0  # A higher Muon rate helps only below this width.
CARRIED_RATE_FRACTION = 0.25
# Of SFT's rates. Losses on rewards keep nothing of the model in place, and high rates undo it.
REWARD_RATE_FRACTION = 0.1
NARROWEST_CPU_BF16 = 128  # Narrower models gain little from it, or lose.


@dataclass(frozen=True)
class DataFacts:
    """All that the defaults need to know about a run's data."""

    vocab_size: int | None  # of the tokenizer
    training_tokens: int  # 0 for a plan that names no data
    validation_tokens: float = math.inf
    examples: int = 0  # 0 for running text
    bpe_vocab_size: int | None = None  # the size asked of a tokenizer that was trained on it
    is_estimate: bool = False

    def step_tokens(self, batch_size: int, seq_len: int) -> float:
        if self.examples:
            return batch_size * self.training_tokens / self.examples
        return batch_size * seq_len


def complete_lengths(settings: Settings) -> Settings:
    """Fills in the sequence length and the model's context length."""
    model, train = settings.model, settings.train
    if model.init_from:
        train = fill(train, seq_len=min(model.context, LONGEST_DEFAULT_SEQUENCE))
        if can_grow_context(model):
            model = replace(model, context=max(model.context, train.seq_len))
    train = fill(train, seq_len=model.context or preset_of(model)["context"])
    # A named preset keeps its position table, and so its number of parameters.
    preset_context = preset_of(model)["context"] if model.preset else 0
    model = fill(model, context=max(train.seq_len, preset_context))
    if train.seq_len > model.context:
        raise StokerError(
            f"train.seq_len ({train.seq_len}) is longer than model.context ({model.context})."
        )
    return replace(settings, model=model, train=train)


def complete_shape(settings: Settings, tokenizer_size: int | None) -> Settings:
    """Fills in the sequence lengths and every model setting."""
    settings = complete_lengths(settings)
    model = fill(settings.model, vocab_size=tokenizer_size)
    # A pretrained model's tokenizer may be longer: see `trainer.unlearned_tokens`.
    if tokenizer_size is not None and model.vocab_size < tokenizer_size and not model.init_from:
        raise StokerError(
            f"model.vocab_size is {model.vocab_size:,}, and the tokenizer has "
            f"{tokenizer_size:,} tokens. Leave it out: it follows from the tokenizer."
        )
    model = complete_model(model)
    train = fill(settings.train, cpu_bf16=gains_from_cpu_bf16(model))
    return replace(settings, model=model, train=train)


def gains_from_cpu_bf16(model: ModelSettings) -> bool:
    return model.width >= NARROWEST_CPU_BF16


def can_grow_context(model: ModelSettings) -> bool:
    return not model.has_position_table and model.rope_scaling == "none"


def carry_on_with_muon(settings: Settings, earlier: Settings) -> Settings:
    """Muon leaves weights so large that AdamW's rates for fine-tuning hardly move them."""
    optim = settings.optim
    is_chosen = optim.name or optim.lr is not None or settings.lora.rank or earlier.lora.rank
    if earlier.optim.name != "muon" or is_chosen:
        return settings
    fraction = 1.0 if earlier.model.init_from else CARRIED_RATE_FRACTION
    fraction *= _rate_fraction(settings) / _rate_fraction(earlier)
    names = ("lr", "embedding_lr", "head_lr", "vector_lr")
    rates = {name: rounded_rate(fraction * getattr(earlier.optim, name)) for name in names}
    return replace(settings, optim=fill(optim, name="muon", **rates))


def _rate_fraction(settings: Settings) -> float:
    """ORPO takes the place of SFT, and has its rates."""
    objective = settings.train.objective
    on_rewards = objective == "grpo" or (objective == "dpo" and settings.dpo.loss != "orpo")
    return REWARD_RATE_FRACTION if on_rewards else 1.0


def complete_tuning_rate(settings: Settings) -> Settings:
    """For examples, as opposed to running text."""
    optim, width = settings.optim, settings.model.width
    if settings.model.init_from and optim.name == "adamw" and not settings.lora.rank:
        optim = fill(optim, lr=rounded_rate(5e-5 * 768 / width * _rate_fraction(settings)))
    return replace(settings, optim=fill(optim, weight_decay=0.0))


def choose_optimizer(settings: Settings) -> Settings:
    """Most pretrained weights come from AdamW, and Muon's rates would undo them."""
    return settings.filled({"optim.name": "adamw" if settings.model.init_from else "muon"})


def has_unit_embedding(settings: Settings) -> bool:
    """Whether the embedding starts at N(0, 1), which suits Muon's large updates."""
    model = settings.model
    our_own_start = model.init_std is None and model.init_from is None
    return settings.optim.name == "muon" and not model.tied and our_own_start


def complete_rates(settings: Settings, step_tokens: int) -> Settings:
    """The other learning rates scale with `optim.lr`, so that it is the only one to tune."""
    optim, width = settings.optim, settings.model.width
    width_scale = math.sqrt(768 / width)
    gentleness = 0.1 * _rate_fraction(settings) if settings.model.init_from else 1.0
    if settings.lora.rank:
        rate = rounded_rate(7e-4 * width_scale * _rate_fraction(settings))
        optim = fill(optim, lr=rate, weight_decay=0.0)
    if optim.name == "adamw":
        batch_scale = min(step_tokens / FULL_RATE_BATCH_TOKENS, 1.0) ** 0.25
        optim = fill(optim, lr=rounded_rate(1.5e-3 * gentleness * batch_scale * width_scale**2))
        optim = fill(optim, embedding_lr=optim.lr, head_lr=optim.lr, vector_lr=optim.lr)
        return replace(settings, optim=fill(optim, beta1=0.9, beta2=0.95, weight_decay=0.1))
    boost = min(max(NARROW_WIDTH / width, 1.0), MOST_NARROW_BOOST)
    optim = fill(optim, lr=rounded_rate(0.02 * boost * gentleness))
    unboosted = optim.lr / boost
    optim = fill(optim, head_lr=rounded_rate(0.2 * unboosted * width_scale))
    unit_rate = rounded_rate(10 * unboosted * width_scale)
    optim = fill(
        optim,
        embedding_lr=unit_rate if has_unit_embedding(settings) else optim.head_lr,
        vector_lr=rounded_rate(0.5 * unboosted),
        # 0.5 was tuned up to NARROW_WIDTH; 0.8 is nanochat's published value.
        beta1=0.5 if width <= NARROW_WIDTH else 0.8,
        beta2=0.99,
        weight_decay=0.01,
    )
    return replace(settings, optim=optim)


def complete_balance(settings: Settings) -> Settings:
    """A trained router is balanced already, and a loss on rewards is too faint to share a step."""
    if not settings.model.experts:
        return settings
    weight = {"pretrain": 0.01, "sft": 0.001}.get(settings.train.objective, 0.0)
    return settings.filled({"train.balance_weight": weight})


def complete_schedule(settings: Settings) -> Settings:
    steps, schedule = settings.train.steps, settings.schedule
    fraction = 0.02 if settings.optim.name == "muon" else 0.05
    warmup = min(math.ceil(max(fraction * steps, min(steps / 10, 10))), 2000)
    floor = 0.1 if schedule.name == "cosine" else 0.0
    return replace(settings, schedule=fill(schedule, warmup=warmup, floor=floor))


def complete_intervals(settings: Settings, step_tokens: int, held_out_tokens: float) -> Settings:
    # A validation token costs a third of a training one; keep the overhead under 10%.
    affordable = 4 * min(settings.eval.tokens, held_out_tokens) / step_tokens
    every = _round_interval(max(min(settings.train.steps / 20, 1000), affordable))
    settings = settings.filled({"eval.every": every})
    return settings.filled({"checkpoint.every": settings.eval.every})


def rounded_rate(rate: float) -> float:
    return float(f"{rate:.3g}")


def _round_interval(steps: float) -> int:
    """Up to the next of 1, 2, 5, 10, 20 and so on."""
    scale = 10 ** int(math.log10(max(steps, 1)))
    return next(scale * factor for factor in (1, 2, 5, 10) if scale * factor >= steps)
