"""All that the doctor learns about a run. Watchers fill it, and rules read it. Needs no torch.

None, or an empty list, always means "not seen". It never means "not there".
"""

import dataclasses
import functools
import json
import typing
from dataclasses import dataclass, field
from typing import Any, Literal

from .places import Place

Rows = list[list[int]]
BATCHES_FILE = "batches.pt"  # a twin's, beside its record, for the reference to train on


# Forward passes


@dataclass
class Reading:
    """What the loss did with a model's scores, read from their gradient by `gradient.py`."""

    classes: int
    count: int = 0  # of positions that have a target
    loss: float | None = None  # the cross-entropy, unless the model gives just one number
    weight: float = 0.0  # the median target's factor in the loss
    logit_std: float = 0.0
    logit_scale: float = 1.0  # the loss's factor on the scores, such as 1 / temperature
    # How far the gradient is from a cross-entropy's, for which all three are 0.
    misfit: float = 0.0
    imbalance: float = 0.0
    damping: float = 0.0
    targets: Rows = field(default_factory=list)  # for each position; below zero where it has none
    pooled: list[int] = field(
        default_factory=list
    )  # in place of `targets`, where a whole row has one
    scores: list[float] = field(default_factory=list)  # of a model that gives one number
    row_weights: list[float] = field(default_factory=list)  # positive if the row is made likelier
    column_weights: list[float] = field(
        default_factory=list
    )  # They become `row_weights` if time comes first.


@dataclass
class Pass:
    """A forward pass that was backpropagated."""

    number: int
    step: int
    shape: list[int]
    vocab_size: int
    loader: int | None
    is_transformers: bool
    backward: int | None = None
    table: int = 0  # identifies the embedding
    tokens: Rows = field(default_factory=list)  # the decoder's, where there is an encoder too
    source: Rows = field(default_factory=list)  # the encoder's
    logits: Reading | None = None
    classifier: Reading | None = None
    heads: int = 0
    all_ignored: bool | None = None  # whether cross_entropy was told to ignore every label
    zero_loss: bool = False

    @property
    def reading(self) -> Reading | None:
        return self.logits or self.classifier


@dataclass
class ModelCall:
    """Any model's call on whole rows: the trained model's, a reference's or a teacher's."""

    step: int
    model: int
    rows: list[int]  # hashes
    place: Place | None
    is_trained: bool = False
    has_dropout: bool = False
    layers: int = 0
    checksum: float | None = None  # of the weights that it used
    output: list[float] = field(default_factory=list)
    next_token_loss: float | None = None  # on the true next tokens, whatever the script's loss


@dataclass
class Sample:
    """The start of a text that a model generated."""

    prompt_length: int
    tokens: list[int] = field(default_factory=list)


@dataclass
class LossCall:
    """The first call of one of PyTorch's loss functions, or of log_softmax."""

    function: str
    place: Place | None
    misuse: Literal["probabilities", "logits", "shapes"] | None = None
    is_in_a_module: bool = False
    label_smoothing: float = 0.0
    dtype: str = ""  # of its result
    rounding: float | None = None  # a 16-bit result's largest error in a log-probability


@dataclass
class Dropout:
    probability: float
    is_on: bool
    module: str | None
    place: Place | None


@dataclass
class BadId:
    id: int
    rows: int
    role: Literal["input", "target"]
    step: int


# Steps


@dataclass
class Backward:
    """`before` and `after` have, for each optimizer, the largest value in some of its gradients."""

    before: list[float]
    after: list[float]
    loss: float
    scale: float  # a GradScaler's, which the loss includes


@dataclass
class Clip:
    limit: float
    by_value: bool
    backwards: int  # how many of the step's backward passes came before it
    tensors: int  # how many gradients it was given


@dataclass
class Step:
    backwards: list[Backward]
    clips: list[Clip]
    ticks: int | None  # how often the scheduler had been stepped
    seconds: dict[str, float]  # by phase: data, forward, backward and optimizer
    lrs: list[float] = field(default_factory=list)  # of each parameter group
    overflowed: bool = False
    repeats: int = 0  # how many tensors were updated again with the same gradient
    optimised: int = 0  # how many trainable tensors the optimizers hold
    largest_gradient: float = 0.0
    gradient_norm: float = 0.0
    # The least and greatest factor by which a tensor's gradient changed after the backward pass.
    gradient_factors: list[float] = field(default_factory=list)
    # The rest are of the median matrix.
    update_ratio: float = 0.0  # its change over its initial size
    adapted_ratio: float | None = None  # the same for the output of a layer with an adapter
    descent: float | None = None  # the cosine of its change with minus its gradient
    decay_to_gradient: float = 0.0
    epsilon_to_gradient: float = 0.0


@dataclass
class Group:
    """An optimizer's parameter group."""

    size: int
    lr: float | None  # that it was built with, or that a cyclic schedule rises to
    weight_decay: float | None
    betas: list[float]


@dataclass
class OptimizerFacts:
    name: str
    place: Place | None
    groups: list[Group]
    state_dtypes: list[str]
    defaults: dict[str, float]  # of its class, for what the script does not pass
    has_stepped: bool


@dataclass
class Schedule:
    """A scheduler's (tick, learning rate) points. A tick is one call of `scheduler.step()`."""

    classes: list[str]
    points: list[tuple[int, float]]


@dataclass
class Start:
    """The counters before the first step, which are above zero after a resume."""

    optimizer_steps: int
    ticks: int | None
    counts_steps: bool | None = None


@dataclass
class Plan:
    steps: int | None = None
    epochs: int | None = None


@dataclass
class NonFinite:
    part: Literal["output", "gradient", "weights", "state"]
    name: str | None
    step: int
    dtype: str | None = None
    eps: float | None = None
    place: Place | None = None


# The model


@dataclass
class Parameter:
    name: str = ""
    size: int = 0
    dtype: str = ""
    trainable: bool = False
    took_part: bool = False  # Its module was called.
    is_adapter: bool = False
    is_classifier: bool = False  # It is the layer that gives the class scores.
    is_users: bool = False  # It is a direct part of a module whose `forward` the user wrote.
    fan_in: int | None = None  # of an nn.Linear's matrix
    owners: list[int] = field(default_factory=list)  # identifies the outermost modules that hold it
    rms: float = 0.0  # before the first step
    std: float = 0.0
    gradients: int = 0  # how many backward passes gave it one
    largest_gradient: float = 0.0
    stale_steps: int = 0  # that began with the last step's gradient still in place
    unreached: float | None = None  # the share of its elements whose gradient was always 0
    in_optimizer: bool = False
    has_master_copy: bool = False
    changed: bool = False
    lr: float = 0.0  # at the peak
    lost: float | None = None  # the share of elements that the step at the peak left as they were
    built: Place | None = None
    initialised: Place | None = None
    used: Place | None = None  # the nearest `forward` of the user's around it


@dataclass
class Cast:
    """What a cast did to a position table."""

    kind: Literal["complex", "frequencies", "positions"]
    old_dtype: str
    new_dtype: str
    place: Place | None
    name: str = ""
    error: float = 0.0
    merged: int = 0
    positions: int = 0


@dataclass
class FailedLoad:
    unused: int
    total: int
    missing: str
    unexpected: str
    step: int
    place: Place | None


@dataclass
class Model:
    width: int
    embedding: str | None
    head: str | None
    tied: bool | None
    declared_tying: tuple[str, bool] | None  # a config's setting, and its value
    was_loaded: bool
    has_tables: bool  # buffers that may hold positions
    compute_dtype: str
    casts: list[Cast]


@dataclass
class MoELayer:
    name: str
    routers: list[str]
    parts: list[str]  # the routers with their biases and earlier layers
    experts: list[str]
    active: int
    loads: list[list[int]]  # for each step and expert
    pull: float | None  # see `routers._pull`


@dataclass
class Replays:
    """How far the outputs move, over their size, when the named tokens are changed."""

    noise: float  # with none changed
    input: float | None
    past: float | None
    future: float | None
    left_padding: float | None
    other_row: float | None
    has_mask: bool
    length: int
    padding: float | None = None
    source: float | None = None
    order: float | None = None
    other_document: float | None = None
    masked: float | None = None
    mask_is_used: bool = False
    hiding_score: float | None = None  # a finite attention score that stands in for a mask
    # The angles of a rotary or sinusoidal table that the forward pass works out.
    longest_angle_axis: int | None = None
    largest_angle: float | None = None
    angle_error: float = 0.0
    stale_cache: float = 0.0  # how far they move when autocast's copies of the weights are renewed
    # How far the outputs move under another seed.
    random_in_training: float | None = None
    random_in_eval_mode: float | None = None
    places: dict[str, Place | None] = field(default_factory=dict)  # where each effect arises


@dataclass
class Structure:
    """Whether the model can carry a signal, from `structure.py`."""

    summed: list[str] = field(
        default_factory=list
    )  # the parameters that make up the first block's input
    has_fixed_addend: bool = False  # A buffer is added to them.
    block: str | None = None
    through_residual: float | None = None  # the tokens' effect with that block's matrices zeroed
    token_share: float | None = None  # of the first block's input
    position_share: float | None = None
    head_width: int | None = None
    score_factor: float | None = None  # on the product of queries and keys
    score_std: float | None = None
    position_effect: float | None = None  # on the attention scores, where all tokens are alike
    absolute_share: float | None = None  # of those scores that change when both positions shift
    linear_pair: list[str] = field(
        default_factory=list
    )  # two layers with no activation between them
    weak_norm: tuple[str, float] | None = None  # a norm, and its output's change at 4x the input
    places: dict[str, Place | None] = field(default_factory=dict)


# Data


@dataclass
class Tokenizer:
    size: int = 0
    special: list[int] | None = None
    eos: int | None = None
    pad: int | None = None
    unk: int | None = None
    bos: int | None = None
    headers: dict[str, str] = field(default_factory=dict)  # what opens a turn of each role


@dataclass
class DecodedRow:
    parts: list[tuple[bool, str]]  # whether each stretch is trained, and its text
    weight: float


@dataclass
class Loader:
    dataset: str
    workers: int
    is_iterable: bool
    saw_a_shuffle: bool
    repeats: bool | None = None  # whether an iterable dataset starts alike under any global seed
    in_order: bool = False
    shuffles: bool = False  # Its sampler is meant to.
    epoch: int | None = None
    rows: int | None = None
    batch: int | None = None
    length: int | None = None
    # The first examples that were read, as the dataset has them before the collator.
    examples: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class DatasetChange:
    """A `map` or `filter` of a Hugging Face dataset that changed its number of rows."""

    before: int
    after: int
    batch_size: int | None  # of a batched map
    place: Place | None


@dataclass
class Peer:
    checksums: dict[str, str]
    rows: list[str]


# The rest of the run


@dataclass
class FastForward:
    ended: Literal["exit", "time", "steps", "save", "stage", "outside", "unguarded", "error"] = (
        "error"
    )
    error: str | None = None
    place: Place | None = None  # where it ended
    lrs: list[float] = field(default_factory=list)  # from the run's first step on
    batches: int = 0
    rows: int = 0
    distinct_rows: int = 0
    distinct_batches: int = 0
    tokens: int = 0
    longest: int = 0
    end_tokens: int = 0
    empty_batches: int = 0
    first_empty: int = 0
    first_repeat: int | None = None  # the step at which a whole batch comes again
    eval_mode_from: int | None = None
    bad_id: BadId | None = None


@dataclass
class Evaluation:
    """The trained model's calls on rows that were not backpropagated."""

    first_step: int
    place: Place | None
    in_eval_mode: bool
    batches: int = 0
    rows: int = 0
    has_loss: bool = False
    randomness: float | None = None  # how far two equal calls differ
    changed_buffers: list[str] = field(default_factory=list)
    shift: int | None = None  # how far ahead of the inputs its targets are
    padding_share: float | None = None  # of its targets
    trained_rows: float | None = None  # the share that is trained on too
    trained_batches: float | None = None  # the share that holds such a row
    # The share of pairs of neighbouring tokens that training has too: of its rows, and of new
    # training rows.
    familiarity: tuple[float, float] | None = None


@dataclass
class Save:
    """The first save after training began, over all its files."""

    step: int
    place: Place | None
    has_optimizer: bool = False
    is_complete: bool = False
    moved: int = 0  # how many tensors had been trained
    missing: list[str] = field(default_factory=list)
    converted: int = 0  # how many of them may be there in another form
    were_asked_for: bool = False  # The missing ones are in the module whose state_dict() was taken.
    follows_state_dict: bool = False  # Some module was asked for one after training began.
    stale: list[str] = field(default_factory=list)  # saved with their values from before training
    wrapped_key: str | None = None  # a key that names a wrapper
    is_safetensors: bool = False


@dataclass
class Twin:
    """One short run of `--prove`."""

    curve: list[float | None] = field(default_factory=list)  # each step's training loss
    held_out: dict[str, float] = field(default_factory=dict)  # by a hash of the batch
    lrs: list[float] = field(default_factory=list)
    is_on_trained_rows: bool = False  # Every later batch held some, so `held_out` has those.


@dataclass
class OptimizerState:
    """Some values of each weight, and of each of its moments."""

    weights: list[list[float]]
    moments: list[dict[str, list[float]]]


@dataclass
class Launch:
    """One launch of `--resume`."""

    first: list[OptimizerState] = field(
        default_factory=list
    )  # of each optimizer, before its first step
    loads: int = 0
    loads_midway: bool = False
    saved: list[OptimizerState] = field(default_factory=list)
    saved_at: int = 0
    names: list[list[str | None]] = field(default_factory=list)
    loss_scale: float | None = None  # at the save, or at the start of the second launch
    earlier_batches: list[int] = field(default_factory=list)
    # These two are of the steps after the save.
    lrs: list[float] = field(default_factory=list)
    batches: list[int] = field(default_factory=list)


@dataclass
class Places:
    """Where the user's code did each thing, the first time."""

    model: Place | None = None
    initialisation: Place | None = None
    cast: Place | None = None
    load: Place | None = None
    optimizer: Place | None = None
    scheduler: Place | None = None  # or the function that works out the learning rate
    scheduler_step: Place | None = None
    loader: Place | None = None
    batch: Place | None = None
    forward: Place | None = None
    targets: Place | None = None
    loss: Place | None = None
    backward: Place | None = None
    clip: Place | None = None
    step: Place | None = None
    zero_grad: Place | None = None
    save: Place | None = None

    def first_of(self, *names: str) -> Place | None:
        return next(filter(None, (getattr(self, name) for name in names)), None)


@dataclass
class Record:
    finished: bool = False
    ended: str | None = None  # why a twin or a launch did
    rank: int = 0
    ranks: int = 1
    steps_taken: int = 0
    problems: list[str] = field(default_factory=list)  # the tracebacks of observations that failed
    places: Places = field(default_factory=Places)

    # Filled during the watched steps.
    passes: list[Pass] = field(default_factory=list)
    calls: list[ModelCall] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    loss_calls: list[LossCall] = field(default_factory=list)
    backwards: int = 0
    steps: list[Step] = field(default_factory=list)
    start: Start | None = None
    start_seconds: float = 0.0
    step_seconds: float = 0.0
    rebuilt_at: list[int] = field(default_factory=list)  # steps whose optimizer replaced an earlier
    saves_untrained: bool = False  # It built an optimizer, and saved weights before any step.
    head_rms: float | None = None
    adapter_size: float | None = None
    bad_id: BadId | None = None
    non_finite: NonFinite | None = None
    failed_loads: list[FailedLoad] = field(default_factory=list)
    mismatched_keys: list[str] = field(
        default_factory=list
    )  # a missing and an unexpected one, of any load
    dataset_changes: list[DatasetChange] = field(default_factory=list)
    plan: Plan | None = None
    declared: dict[str, list[float]] = field(default_factory=dict)  # see `declared_settings`

    # Filled after them.
    is_described: bool = False
    model_name: str = ""
    is_sharded: bool = False
    model: Model | None = None
    parameters: list[Parameter] = field(default_factory=list)
    dropouts: list[Dropout] = field(default_factory=list)
    moe_layers: list[MoELayer] = field(default_factory=list)
    frozen_rows: list[tuple[int, float]] = field(
        default_factory=list
    )  # a token, and its embedding's relative size
    optimizers: list[OptimizerFacts] = field(default_factory=list)
    carries_rounding: bool | None = None  # whether updates too small for 16 bits add up
    schedule: Schedule | None = None
    stray_scheduler: tuple[str, Place | None] | None = None
    lr_follows_loss: bool = False
    tokenizer: Tokenizer = field(default_factory=Tokenizer)
    time_major: bool | None = None
    padding_id: int | None = None
    source_padding_id: int | None = None
    decoded: list[DecodedRow] = field(default_factory=list)
    loader: Loader | None = None
    replays: Replays | None = None
    structure: Structure | None = None
    peers: list[Peer] = field(default_factory=list)

    fast_forward: FastForward | None = None
    evaluation: Evaluation | None = None
    save: Save | None = None
    aliased_state: Place | None = None  # where a state_dict() is kept, uncopied, for a later save
    right_padded_prompts: Place | None = None  # where such a batch was continued
    twin: Twin | None = None
    launch: Launch | None = None

    def to_json(self) -> str:
        return json.dumps(self, default=vars)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Record":
        return _typed(cls, json.loads(text))


_hints = functools.cache(typing.get_type_hints)


def _typed(kind: Any, value: Any) -> Any:
    """Turns what JSON has made of a value back into its annotated type."""
    if not isinstance(value, list | dict) or kind in (Any, Rows, list[int], list[float]):
        return value
    arguments = typing.get_args(kind)
    if type(None) in arguments:
        return _typed(arguments[0], value)
    if kind is Place:
        return Place(*value)
    if isinstance(value, dict):
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            return kind(**{key: _typed(_hints(kind)[key], item) for key, item in value.items()})
        return {key: _typed(arguments[1], item) for key, item in value.items()}
    if typing.get_origin(kind) is tuple:
        return tuple(map(_typed, arguments, value))
    return [_typed(arguments[0], item) for item in value]
