"""Every setting, as one typed tree. Flags, YAML files and `config.yaml` all spell this tree."""

from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from stoker.model.families import FAMILIES
from stoker.model.families.family import is_marked

# The default of a setting that follows from others. `trainer.resolve` fills every one in before
# anything is built, so the rest of the code sees the annotated type.
DERIVED: Any = object()

Section = TypeVar("Section")
RUN_LENGTHS = ("train.steps", "train.tokens", "train.epochs")


def setting(default: Any, meaning: str, **bounds: float) -> Any:
    """`bounds` takes `at_least`, `above`, `at_most` and `below`."""
    metadata = {"help": meaning, "bounds": bounds, "derived": default is DERIVED}
    return field(default=None if default is DERIVED else default, metadata=metadata)


@dataclass(frozen=True)
class DataSettings:
    path: list[str] | None = setting(
        None, "Files, folders, globs, data sets of the hub, or prefixes of prepared stores."
    )
    weights: list[float] | None = setting(None, "Weight of each path in a mixture.", above=0)
    eval_path: list[str] | None = setting(None, "Validation files, in place of a held-out part.")
    split: list[float] | None = setting(
        None, "Megatron's split: train, validation and test parts, in file order.", at_least=0
    )
    split_rounding: Literal["cumulative", "separate"] = setting(
        "cumulative", "How data.split rounds: as Megatron does today, or as it did of old."
    )
    format: Literal["text", "pairs", "chat"] = setting(
        DERIVED, "Plain text; source, separator and target; or turns in the chat template."
    )
    text: str = setting("text", "The column that holds the text, or a template of columns.")
    source: str | None = setting(
        None, "The column that the model is given, or a template such as '{context}\\n{question}'."
    )
    target: str | None = setting(None, "The column that the model learns to write.")
    rejected: str | None = setting(
        None, "Of preference pairs, the column of the worse answer; data.target has the better."
    )
    separator: str = setting(DERIVED, "What stands between source and target; a line break.")
    chat_template: str | None = setting(
        None, "A chat template in place of the model's: a Jinja file, or a model that has one."
    )
    chat_template_kwargs: str | None = setting(
        None, """Variables for the chat template, such as '{"enable_thinking": false}'."""
    )
    too_long: Literal["cut_middle", "cut_end", "cut_start", "drop", "stop"] = setting(
        "cut_middle", "For a row over train.seq_len: where to cut its longest text; or drop, stop."
    )
    pack: bool = setting(True, "Join examples into one row, where they cannot see each other.")
    encoding: str = setting("utf-8", "Encoding of the files, such as gb18030.")
    file_format: (
        Literal["jsonl", "json", "csv", "tsv", "xlsx", "parquet", "arrow", "txt"] | None
    ) = setting(None, "Format of the files, where their names do not tell it.")
    parse_special_tokens: bool = setting(
        False, "Read special tokens' spellings as tokens, for text that is already templated."
    )
    reader_version: int = setting(
        3, "How files become tokens. A stored run keeps its own: 1 or 2.", at_least=1, at_most=3
    )
    skip_broken: bool = setting(False, "Skip and count lines that cannot be read.")
    cache: str | None = setting(None, "Folder for tokenised text; stoker-cache beside --out.")
    isolate_documents: bool = setting(False, "Keep packed documents from seeing each other.")
    reset_positions: bool = setting(DERIVED, "Restart positions at each document.")
    mask_after_end: bool = setting(False, "No loss on the guess that follows an end token.")


@dataclass(frozen=True)
class TokenizerSettings:
    path: str | None = setting(None, "A tokenizer.json, folder, hub name or PanGu prefix.")
    merges: str | None = setting(None, "GPT-2's merges file; the path is then its vocab.json.")
    vocab_size: int | None = setting(
        None, "Size of the byte-level BPE to train.", at_least=257, at_most=1 << 21
    )
    add_tokens: list[str] | None = setting(None, "New tokens. The embedding grows to hold them.")
    start_token: str | None = setting(None, "The start token.")
    end_token: str | None = setting(None, "The token that ends each document.")
    add_start: bool | None = setting(
        None, "Begin each document and prompt with the start token; by default if it already does."
    )


if TYPE_CHECKING:
    Arch = str
else:
    Arch = Literal[tuple(FAMILIES)]


@dataclass(frozen=True)
class ModelSettings:
    preset: str = setting(DERIVED, "A named shape, such as tiny, small, base or gpt2-124m.")
    init_from: str | None = setting(None, "Start from a run, a model folder or a hub name.")
    arch: Arch = setting(DERIVED, "The family that supplies the settings below.")
    layers: int = setting(DERIVED, "Number of blocks.", at_least=1, at_most=1024)
    width: int = setting(DERIVED, "Width of the residual stream.", at_least=2, at_most=65536)
    heads: int = setting(DERIVED, "Query heads.", at_least=1, at_most=65536)
    kv_heads: int = setting(DERIVED, "Key/value heads.", at_least=1)
    head_size: int = setting(DERIVED, "Width of one head.", at_least=1)
    ffn_width: int = setting(DERIVED, "Inner width of the MLP, or of each expert.", at_least=1)
    experts: int | None = setting(
        None, "Make each MLP a mixture of so many experts.", at_least=0, at_most=4096
    )
    active_experts: int | None = setting(None, "Experts that each token goes to; 2.", at_least=1)
    normalize_routing: bool | None = setting(
        None, "A token's weights of its experts sum to 1; true unless it has only one."
    )
    vocab_size: int = setting(DERIVED, "Embedding rows; follows the tokenizer.", at_least=2)
    vocab_multiple: int = setting(1, "Pad the embedding to a multiple of this.", at_least=1)
    context: int = setting(DERIVED, "Longest sequence; follows train.seq_len.", at_least=1)
    norm: Literal["rms", "layer"] = setting(DERIVED, "RMSNorm or LayerNorm.")
    norm_eps: float = setting(DERIVED, "Epsilon of the norms.", above=0)
    activation: Literal["swiglu", "geglu", "gelu", "gelu_tanh"] = setting(
        DERIVED, "Form of the MLP."
    )
    positions: Literal["rope", "learned"] = setting(DERIVED, "RoPE or a learned table.")
    rope_base: float = setting(10_000.0, "Base of the RoPE frequencies.", above=1)
    rope_scaling: Literal["none", "linear", "dynamic", "llama3", "yarn", "longrope"] = setting(
        "none", "How RoPE is stretched over a longer context."
    )
    rope_factor: float = setting(1.0, "How far it is stretched.", at_least=1)
    rope_context: int | None = setting(None, "The context before stretching.", at_least=1)
    rope_slow_turns: float = setting(1.0, "Turns in it below which a pair is stretched.", above=0)
    rope_fast_turns: float | None = setting(
        None, "Turns above which a pair is left alone.", above=0
    )
    rope_short_factors: list[float] | None = setting(
        None, "longrope: each pair's stretch within rope_context.", above=0
    )
    rope_long_factors: list[float] | None = setting(None, "The same, beyond it.", above=0)
    rope_fraction: float | None = setting(
        None, "The part of each head that RoPE turns; all of it.", above=0, at_most=1
    )
    no_rope_every: int | None = setting(None, "Every nth block has no positions.", at_least=0)
    no_rope_layers: list[int] | None = setting(None, "Nor have these, counting from 0.", at_least=0)
    sliding_window: int | None = setting(None, "Attend to only so many latest tokens.", at_least=0)
    full_attention_every: int | None = setting(None, "Every nth block has no window.", at_least=0)
    full_attention_layers: list[int] | None = setting(
        None, "Nor have these, counting from 0.", at_least=0
    )
    window_rope_base: float | None = setting(
        None, "Blocks with a window have this RoPE base, and no stretch.", above=1
    )
    query_scale_size: int | None = setting(
        None, "Attention's logits are divided by its root; the head size.", at_least=1
    )
    post_norms: bool | None = setting(None, "Normalise each branch's output too, as Gemma does.")
    scale_embedding: bool | None = setting(None, "Multiply embeddings by the width's root.")
    qk_norm: bool = setting(DERIVED, "Normalise queries and keys.")
    qkv_bias: bool = setting(DERIVED, "Biases on query, key and value.")
    output_bias: bool = setting(DERIVED, "A bias on the attention output.")
    mlp_bias: bool = setting(DERIVED, "Biases in the MLP.")
    tied: bool = setting(DERIVED, "Use the embedding as the head.")
    query_layer: bool = setting(DERIVED, "Add PanGu-α's query layer after the blocks.")
    dropout: float = setting(0.0, "Dropout on embeddings and branches.", at_least=0, below=1)
    attention_dropout: float = setting(DERIVED, "Dropout on attention.", at_least=0, below=1)
    init_std: float | None = setting(None, "Initialise as GPT-2 does, at this scale.", above=0)

    @property
    def has_position_table(self) -> bool:
        return self.positions == "learned" or self.query_layer

    @property
    def is_gated(self) -> bool:
        return self.activation in ("swiglu", "geglu")

    @property
    def rope_size(self) -> int:
        return int(self.head_size * (self.rope_fraction or 1))

    def window_of(self, layer: int) -> int | None:
        is_full = is_marked(layer, self.full_attention_every, self.full_attention_layers)
        return None if is_full else self.sliding_window or None

    def has_rope(self, layer: int) -> bool:
        return not is_marked(layer, self.no_rope_every, self.no_rope_layers)


Projection = Literal["query", "key", "value", "output", "gate", "up", "down"]


@dataclass(frozen=True)
class LoraSettings:
    rank: int = setting(
        0, "Train adapters of this rank, and freeze the model.", at_least=0, at_most=4096
    )
    alpha: float | None = setting(
        None, "Adapters are scaled by alpha / rank; twice the rank.", above=0
    )
    dropout: float = setting(0.0, "Dropout on the adapters' inputs.", at_least=0, below=1)
    targets: list[Projection] | None = setting(None, "The matrices to adapt; by default all.")
    quantize: Literal["none", "nf4"] = setting(
        "none", "nf4 is QLoRA: the blocks' frozen matrices take 4 bits a weight."
    )
    token_ids: list[int] | None = setting(
        None,
        "Rows of embedding and head that train too; new tokens, and those the base never learned.",
        at_least=0,
    )

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / self.rank


@dataclass(frozen=True)
class DpoSettings:
    loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = setting(
        "sigmoid", "sigmoid is DPO itself. simpo and orpo need no reference model."
    )
    beta: float = setting(DERIVED, "Scale of the rewards: 0.1, or for simpo 2.", above=0)
    gamma: float = setting(0.5, "The margin that simpo aims at.", at_least=0)
    sft_weight: float = setting(
        DERIVED, "Weight of an SFT loss on the chosen answers: 0, or for orpo 1.", at_least=0
    )


@dataclass(frozen=True)
class GrpoSettings:
    reward: list[str] | None = setting(
        None, "Each is exact_match, final_number, regex:PATTERN or FILE.py:FUNCTION."
    )
    reward_weights: list[float] | None = setting(None, "Weight of each reward; by default 1.")
    group_size: int = setting(8, "Answers sampled for each prompt.", at_least=2, at_most=4096)
    max_new_tokens: int = setting(
        DERIVED, "Most tokens in an answer: 256, or half of train.seq_len.", at_least=1
    )
    temperature: float = setting(1.0, "Temperature of the sampling.", above=0)
    beta: float = setting(0.0, "Weight of the KL divergence from the first model.", at_least=0)
    iterations: int = setting(1, "Steps that learn from one batch of samples.", at_least=1)
    clip: float = setting(0.2, "How far a token's probability ratio may go from 1.", above=0)
    clip_high: float = setting(DERIVED, "The same, upwards; DAPO has 0.28.", above=0)


@dataclass(frozen=True)
class TrainSettings:
    objective: str = setting(DERIVED, "pretrain, sft, dpo or grpo; by the verb and the data.")
    steps: int = setting(DERIVED, "Length of the run in steps.", at_least=1)
    tokens: int | None = setting(None, "Length of the run in tokens.", at_least=1)
    epochs: float | None = setting(None, "Length of the run in passes over the data.", above=0)
    seq_len: int = setting(
        DERIVED, "Tokens in a sequence, or most in an example.", at_least=2, at_most=1 << 24
    )
    batch_size: int = setting(
        DERIVED,
        "Sequences, examples, pairs or sampled answers a step, in all.",
        at_least=1,
        at_most=1 << 20,
    )
    micro_batch_size: int = setting(DERIVED, "Most sequences on a device at once.", at_least=1)
    seed: int = setting(0, "Seed of the weights, the data order and dropout.", at_least=0)
    device: Literal["auto", "cuda", "mps", "cpu"] = setting("auto", "Where to compute.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "Precision of the computation. Weights always stay in fp32."
    )
    cpu_bf16: bool = setting(DERIVED, "auto means bf16 on a CPU that has it; from width 128.")
    balance_weight: float | None = setting(
        None, "Weight of a mixture's balancing loss: 0.01; in SFT 0.001; on rewards 0.", at_least=0
    )
    fp8: bool = setting(False, "Multiply the blocks' matrices in fp8, through torchao.")
    fast_path: bool = setting(True, "Use fast kernels and the compiler; false: plain PyTorch.")
    compile: Literal["auto", "always", "never"] = setting("auto", "Compile blocks; auto: on CUDA.")
    fuse_projections: bool = setting(False, "One product for q, k and v, and one for gate and up.")
    cuda_graphs: bool = setting(False, "Replay the compiled blocks as CUDA graphs.")
    activation_checkpointing: bool = setting(False, "Recompute blocks to save memory.")


@dataclass(frozen=True)
class OptimSettings:
    name: Literal["muon", "adamw"] = setting(DERIVED, "Optimizer of the blocks' matrices.")
    lr: float = setting(DERIVED, "Peak rate of the blocks' matrices.", at_least=0)
    embedding_lr: float = setting(DERIVED, "Peak rate of the embeddings.", at_least=0)
    head_lr: float = setting(DERIVED, "Peak rate of the head, tied or not.", at_least=0)
    vector_lr: float = setting(DERIVED, "Peak rate of gains and biases.", at_least=0)
    weight_decay: float = setting(DERIVED, "Decoupled decay of matrices.", at_least=0)
    beta1: float = setting(DERIVED, "AdamW's first beta.", at_least=0, below=1)
    beta2: float = setting(DERIVED, "AdamW's second beta.", at_least=0, below=1)
    eps: float = setting(1e-10, "AdamW's epsilon.", above=0)
    clip: float = setting(1.0, "Largest global gradient norm; 0 turns clipping off.", at_least=0)


@dataclass(frozen=True)
class ScheduleSettings:
    name: Literal["linear", "cosine", "inverse_sqrt", "noam", "constant"] = setting(
        "linear", "What follows the warm-up."
    )
    warmup: float = setting(
        DERIVED, "Steps of linear warm-up; below 1, a fraction of the run.", at_least=0
    )
    warmup_unit: Literal["auto", "steps"] = setting("auto", "steps: also below 1, it is steps.")
    decay_steps: int | None = setting(None, "Where the decay ends; the last step.", at_least=1)
    formula: Literal["stoker", "megatron", "megatron-1.1"] = setting(
        "stoker", "Whose version of the curve to follow."
    )
    tail: float = setting(
        0.65, "Fraction of the run that `linear` decays over.", above=0, at_most=1
    )
    floor: float = setting(
        DERIVED, "Lowest rate, as a fraction of the peak.", at_least=0, at_most=1
    )


@dataclass(frozen=True)
class LossScaleSettings:
    initial: float = setting(2.0**16, "First loss scale under fp16.", above=0)
    dynamic: bool = setting(True, "Halve the scale on overflow, and double it when all is well.")
    window: int = setting(1000, "Clean steps before the scale doubles.", at_least=1)
    hysteresis: int = setting(1, "Overflows before the scale halves.", at_least=1)
    minimum: float = setting(1.0, "Lowest scale.", above=0)


@dataclass(frozen=True)
class ParallelSettings:
    tensor: int = setting(1, "Ranks that share each matrix product.", at_least=1)
    context: int = setting(1, "Ranks that share each sequence.", at_least=1)
    pipeline: int = setting(1, "Stages, each with some of the blocks.", at_least=1)
    expert: int = setting(1, "Data-parallel ranks that share out a mixture's experts.", at_least=1)
    shard: bool = setting(False, "Shard weights and optimizer state over the other ranks (FSDP2).")
    shard_size: int = setting(
        0,
        "Shard within groups of so many ranks, such as a node's, and replicate across.",
        at_least=0,
    )
    offload: bool = setting(False, "Keep the optimizer's state in the host's memory.")
    backend: Literal["auto", "nccl", "gloo"] = setting("auto", "auto: NCCL on CUDA, else gloo.")
    timeout: float = setting(1800.0, "Seconds that ranks wait for one that hangs.", at_least=1)


@dataclass(frozen=True)
class CheckpointSettings:
    every: int = setting(DERIVED, "Steps between checkpoints.", at_least=1)
    keep: int = setting(3, "Newest checkpoints to keep, besides the best.", at_least=1)


@dataclass(frozen=True)
class EvalSettings:
    every: int = setting(DERIVED, "Steps between validations.", at_least=1)
    tokens: int = setting(DERIVED, "Most tokens in one validation; 0 for none.", at_least=0)
    patience: int = setting(0, "Stop after so many validations with no new best.", at_least=0)
    benchmark: list[str] | None = setting(
        None, "Files of multiple-choice questions, to score at each validation."
    )
    shots: int = setting(0, "Solved questions to show before each one.", at_least=0, at_most=256)
    fresh: bool = setting(False, "Validate on new sequences each time, as Megatron does.")


@dataclass(frozen=True)
class LogSettings:
    every: int = setting(1, "Steps between rows of metrics.jsonl.", at_least=1)
    sample_tokens: int = setting(48, "Length of the sample at each validation.", at_least=0)
    sample_prompt: str = setting("", "What the samples continue.")
    trackers: list[Literal["wandb", "swanlab", "mlflow"]] | None = setting(
        None, "Also send metrics, samples and findings to these."
    )
    project: str | None = setting(None, "The trackers' project or experiment.")


Formats = list[Literal["log", "tensorboard", "none"]]


@dataclass(frozen=True)
class MonitorSettings:
    """Settings that MindFormers' TrainingStateMonitor also has keep its names."""

    target: list[str] | None = setting(None, "Regular expressions that select parameters.")
    invert: bool = setting(False, "Select the parameters that `target` does not match.")
    step_interval: int = setting(1, "Steps between readings of the formats below.", at_least=1)
    local_norm_format: Formats | None = setting(None, "Each gradient's norm on this device.")
    device_local_norm_format: Formats | None = setting(None, "The same, of all gradients.")
    local_loss_format: Formats | None = setting(None, "Each micro-batch's loss.")
    device_local_loss_format: Formats | None = setting(None, "The sum of those losses.")
    optimizer_state_format: Formats | None = setting(None, "Norms of the optimizer's moments.")
    weight_state_format: Formats | None = setting(None, "The norm of all weights.")
    max_attention_logit_format: Formats | None = setting(None, "Each head's largest logit.")
    stable_rank_format: Formats | None = setting(None, "Each matrix's stable rank.")
    stable_rank_target: list[str] | None = setting(None, "Its matrices; by default `target`.")
    stable_rank_step_interval: int = setting(100, "Steps between its readings.", at_least=1)
    power_iteration_num: int = setting(30, "Iterations for its top eigenvalue.", at_least=1)
    throughput_baseline: float | None = setting(None, "Sequences a second a device.", above=0)
    use_local_norm: bool = setting(False, "Record the embedding's local norm at every step.")
    use_checkpoint_health_monitor: bool = setting(False, "Judge checkpoints by that norm too.")
    embedding_local_norm_threshold: float = setting(1.0, "The norm that is unhealthy.", above=0)
    print_struct: bool = setting(False, "Print the trainable parameters' names, and stop.")
    health_interval: int = setting(20, "Steps between readings by layer; 0 for none.", at_least=0)
    replica_interval: int = setting(100, "Steps between comparing replicas; 0: never.", at_least=0)
    guard: bool = setting(True, "Skip non-finite steps and spikes; roll back if that fails.")
    spike_deviations: float = setting(6.0, "Robust deviations that make a spike.", above=0)
    loss_near_zero: bool | None = setting(
        None, "Judge steps by the gradient alone, as suits DPO and GRPO, whose default it is."
    )
    max_skips: int = setting(10, "Skips in a row before a rollback.", at_least=1)
    max_rollbacks: int = setting(3, "Tries at one trouble before stopping.", at_least=0)
    check_for_nan_in_loss_and_grad: bool = setting(False, "Stop at the first non-finite step.")
    use_skip_data_by_global_norm: bool = setting(False, "Skip steps at a fixed gradient norm.")
    global_norm_spike_threshold: float = setting(3.0, "That norm.", above=0)
    global_norm_spike_count_threshold: int = setting(10, "Stop at so many in a row.", at_least=1)


@dataclass(frozen=True)
class Settings:
    data: DataSettings = field(default_factory=DataSettings)
    tokenizer: TokenizerSettings = field(default_factory=TokenizerSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    lora: LoraSettings = field(default_factory=LoraSettings)
    dpo: DpoSettings = field(default_factory=DpoSettings)
    grpo: GrpoSettings = field(default_factory=GrpoSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    optim: OptimSettings = field(default_factory=OptimSettings)
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)
    loss_scale: LossScaleSettings = field(default_factory=LossScaleSettings)
    parallel: ParallelSettings = field(default_factory=ParallelSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    log: LogSettings = field(default_factory=LogSettings)
    monitor: MonitorSettings = field(default_factory=MonitorSettings)

    @classmethod
    def from_flat(cls, values: Mapping[str, Any]) -> "Settings":
        """From names such as `optim.lr`; what is absent keeps its default."""
        return cls().changed(values)

    def changed(self, values: Mapping[str, Any]) -> "Settings":
        sections = by_section(values).items()
        return replace(
            self, **{name: replace(getattr(self, name), **new) for name, new in sections}
        )

    def filled(self, defaults: Mapping[str, Any]) -> "Settings":
        """With these values for the settings that have none yet."""
        own = self.flat()
        return self.changed({name: value for name, value in defaults.items() if own[name] is None})

    def without_dropout(self) -> "Settings":
        names = "model.dropout", "model.attention_dropout", "lora.dropout"
        return self.changed(dict.fromkeys(names, 0.0))

    @property
    def idle_sections(self) -> list[str]:
        """Those of the other objectives. They are neither resolved nor saved."""
        return [name for name in ("dpo", "grpo") if name != self.train.objective]

    def flat(self) -> dict[str, Any]:
        return {
            f"{section}.{key}": value
            for section, values in vars(self).items()
            for key, value in vars(values).items()
        }


def all_settings() -> Iterator[tuple[str, Field[Any]]]:
    for section, values in vars(Settings()).items():
        for definition in fields(values):
            yield f"{section}.{definition.name}", definition


def by_section(values: Mapping[str, Any]) -> dict[str, Any]:
    """`{"optim.lr": 0.1}` as `{"optim": {"lr": 0.1}}`."""
    sections: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        section, key = name.split(".")
        sections.setdefault(section, {})[key] = value
    return sections


def fill(section: Section, **defaults: Any) -> Section:
    """One section, with these values for the settings that have none yet."""
    unset = {name: value for name, value in defaults.items() if getattr(section, name) is None}
    return replace(section, **unset)  # type: ignore[type-var]
