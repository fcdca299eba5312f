"""The Megatron flags that Stoker takes, their spellings, and why others are unused or refused."""

import argparse
import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from stoker.config.parsing import number, parse_settings
from stoker.errors import StokerError
from stoker.i18n import Message

# The value of each flag that the user gave, under its current spelling.
Flags = Mapping[str, Any]

# Each of these flags gives its value to one setting: flag -> (setting, Megatron's default).
DIRECT: dict[str, tuple[str, float | None]] = {
    "--num-layers": ("model.layers", None),
    "--hidden-size": ("model.width", None),
    "--num-attention-heads": ("model.heads", None),
    "--kv-channels": ("model.head_size", None),
    "--ffn-hidden-size": ("model.ffn_width", None),
    "--max-position-embeddings": ("model.context", None),
    "--norm-epsilon": ("model.norm_eps", 1e-5),
    "--hidden-dropout": ("model.dropout", 0.1),
    "--attention-dropout": ("model.attention_dropout", 0.1),
    "--init-method-std": ("model.init_std", 0.02),
    "--seq-length": ("train.seq_len", None),
    "--micro-batch-size": ("train.micro_batch_size", None),
    "--global-batch-size": ("train.batch_size", None),
    "--train-iters": ("train.steps", None),
    "--seed": ("train.seed", 1234),
    "--lr": ("optim.lr", None),
    "--weight-decay": ("optim.weight_decay", 0.01),
    "--adam-beta1": ("optim.beta1", 0.9),
    "--adam-beta2": ("optim.beta2", 0.999),
    "--adam-eps": ("optim.eps", 1e-8),
    "--lr-decay-iters": ("schedule.decay_steps", None),
    "--lr-warmup-iters": ("schedule.warmup", None),
    "--initial-loss-scale": ("loss_scale.initial", 2.0**32),
    "--loss-scale-window": ("loss_scale.window", 1000),
    "--hysteresis": ("loss_scale.hysteresis", 2),
    "--min-loss-scale": ("loss_scale.minimum", 1.0),
    "--tensor-model-parallel-size": ("parallel.tensor", 1),
    "--distributed-backend": ("parallel.backend", None),
    "--vocab-file": ("tokenizer.path", None),
    "--merge-file": ("tokenizer.merges", None),
    "--save-interval": ("checkpoint.every", None),
    "--eval-interval": ("eval.every", 1000),
    "--log-interval": ("log.every", 100),
    "--wandb-project": ("log.project", None),
}

# These flags take no value: flag -> (setting, its value with the flag, its value without).
SWITCHES: dict[str, tuple[str, Any, Any]] = {
    "--openai-gelu": ("model.activation", "gelu_tanh", "gelu"),
    "--untie-embeddings-and-output-weights": ("model.tied", False, True),
    "--reset-attention-mask": ("data.isolate_documents", True, False),
    "--reset-position-ids": ("data.reset_positions", True, False),
    "--eod-mask-loss": ("data.mask_after_end", True, False),
}

_COUNT = number(int, at_least=1)


def _sets(setting: str) -> Message:
    return Message("This sets {setting}.", setting=setting)


# `translate` computes settings from these: flag -> (type, help). The type of a switch is bool.
INDIRECT: dict[str, tuple[Any, str]] = {
    "--data-path": (
        list,
        Message(
            "The prefixes of token stores, or `WEIGHT PREFIX WEIGHT PREFIX ...` for a data mixture."
        ),
    ),
    "--split": (str, Message("The training, validation and test shares. Default: 969,30,1.")),
    "--make-vocab-size-divisible-by": (
        _COUNT,
        Message("Pad the vocabulary to a multiple of this. Default: 128, or 1 for PanGu-α."),
    ),
    "--min-lr": (number(float, at_least=0), Message("The final learning rate. Default: 0.")),
    "--lr-warmup-fraction": (
        number(float, at_least=0, at_most=1),
        Message("Warm up for this fraction of --lr-decay-iters."),
    ),
    "--clip-grad": (
        number(float),
        Message("Clip the gradient norm to this; 0 turns it off. Default: 1."),
    ),
    "--fp16": (bool, Message("Compute in fp16, with loss scaling.")),
    "--bf16": (bool, Message("Compute in bf16.")),
    "--loss-scale": (number(float, above=0), Message("Use this fixed loss scale.")),
    "--checkpoint-activations": (bool, Message("Recompute activations to save memory.")),
    "--eval-iters": (
        number(int, at_least=0),
        Message("Validate on this many global batches. Default: 100."),
    ),
    "--save": (str, Message("The folder for the run's checkpoints and logs.")),
    "--load": (str, Message("The same folder as --save, or weights to start from.")),
    "--finetune": (bool, Message("Take only the weights of --load, and start at step 1.")),
    "--exit-on-missing-checkpoint": (bool, Message("Stop if --load holds no checkpoint.")),
    "--local-rank": (number(int), Message("This is ignored in favour of LOCAL_RANK.")),
    "--train-samples": (
        _COUNT,
        Message("The run's length in sequences, instead of --train-iters."),
    ),
    "--lr-decay-samples": (_COUNT, Message("Decay the learning rate over this many sequences.")),
    "--lr-warmup-samples": (number(int, at_least=0), Message("Warm up for this many sequences.")),
    "--decoupled-lr": (
        number(float, above=0),
        Message("The peak learning rate of the embedding and LM head."),
    ),
    "--decoupled-min-lr": (
        number(float, at_least=0),
        Message(
            "This is only checked: --decoupled-lr always decays in the ratio of --min-lr to --lr."
        ),
    ),
    "--tokenizer-model": (str, Message("The tokenizer's folder, hub name or SentencePiece file.")),
    "--swiglu": (bool, Message("Use a gated MLP (SwiGLU).")),
    "--disable-bias-linear": (bool, Message("Use no biases in attention or the MLP.")),
    "--add-qkv-bias": (bool, Message("Keep the query, key and value biases in any case.")),
    "--qk-layernorm": (bool, Message("Normalise queries and keys.")),
    "--group-query-attention": (bool, Message("Let query heads share key/value heads.")),
    "--num-query-groups": (
        _COUNT,
        Message("The number of key/value heads, with --group-query-attention. Default: 1."),
    ),
    "--use-rotary-position-embeddings": (bool, Message("Use rotary position embeddings (RoPE).")),
    "--no-position-embedding": (bool, Message("Use no learned positions. It needs RoPE.")),
    "--rotary-base": (
        number(float, above=1),
        Message("The base of the RoPE frequencies. Default: 10000."),
    ),
    "--rotary-percent": (
        number(float, above=0, at_most=1),
        Message("The fraction of each head that RoPE rotates."),
    ),
    "--rotary-seq-len-interpolation-factor": (
        _COUNT,
        Message("Scale RoPE linearly by this factor."),
    ),
    "--use-rope-scaling": (bool, Message("Scale RoPE as Llama 3.1 does.")),
    "--rope-scaling-factor": (
        number(float, at_least=1),
        Message("The factor for --use-rope-scaling. Default: 8."),
    ),
    "--num-experts": (
        number(int, at_least=0),
        Message("Make each MLP an MoE of this many experts."),
    ),
    "--moe-router-topk": (_COUNT, Message("Route each token to this many experts. Default: 2.")),
    "--moe-ffn-hidden-size": (
        _COUNT,
        Message("The inner size of each expert. Default: --ffn-hidden-size."),
    ),
    "--moe-router-pre-softmax": (bool, Message("Do not normalise a token's router weights.")),
    "--moe-aux-loss-coeff": (
        number(float, at_least=0),
        Message("The weight of each layer's load-balancing loss. Default: 0."),
    ),
    "--pipeline-model-parallel-size": (_COUNT, _sets("parallel.pipeline")),
    "--context-parallel-size": (_COUNT, _sets("parallel.context")),
    "--expert-model-parallel-size": (_COUNT, _sets("parallel.expert")),
    "--use-distributed-optimizer": (bool, _sets("parallel.shard")),
    "--use-torch-fsdp2": (bool, _sets("parallel.shard")),
    "--use-megatron-fsdp": (bool, _sets("parallel.shard")),
    "--use-custom-fsdp": (bool, _sets("parallel.shard")),
    "--num-distributed-optimizer-instances": (
        _COUNT,
        Message("Keep this many replicas of the sharded optimizer state."),
    ),
    "--optimizer-cpu-offload": (bool, _sets("parallel.offload")),
    "--optimizer-offload-fraction": (
        number(float, at_least=0, at_most=1),
        Message("Any fraction above 0 offloads all of the optimizer state."),
    ),
    "--distributed-timeout-minutes": (_COUNT, _sets("parallel.timeout")),
}

# Stoker supports only these values of these flags.
LIMITED: dict[str, tuple[str, ...]] = {
    "--lr-decay-style": ("linear", "cosine", "constant", "inverse-square-root"),
    "--recompute-granularity": ("full",),
    "--recompute-method": ("uniform",),
    "--recompute-num-layers": ("1",),
    "--data-impl": ("mmap", "infer"),
    "--tokenizer-type": (
        *("GPT2BPETokenizer", "HuggingFaceTokenizer", "Llama2Tokenizer"),
        *("SentencePieceTokenizer", "GPTSentencePieceTokenizer"),
    ),
    "--position-embedding-type": ("learned_absolute", "rope"),
    "--normalization": ("LayerNorm", "RMSNorm"),
    "--optimizer": ("adam",),
    "--fp8-format": ("hybrid",),
    "--moe-router-load-balancing-type": ("aux_loss", "global_aux_loss", "none"),
    "--moe-router-score-function": ("softmax",),
    "--moe-layer-freq": ("1",),
    "--data-parallel-sharding-strategy": ("no_shard", "optim", "optim_grads", "optim_grads_params"),
}

# Old spelling -> current spelling.
RENAMED = {
    "--model-parallel-size": "--tensor-model-parallel-size",
    "--batch-size": "--micro-batch-size",
    "--warmup": "--lr-warmup-fraction",
    "--min-scale": "--min-loss-scale",
    "--layernorm-epsilon": "--norm-epsilon",
    "--checkpoint-num-layers": "--recompute-num-layers",
    "--local_rank": "--local-rank",
}


REQUIRED = (
    *("--num-layers", "--hidden-size", "--num-attention-heads", "--max-position-embeddings"),
    *("--seq-length", "--micro-batch-size", "--train-iters", "--lr", "--data-path"),
)

# This is the advice for a refused flag whose name contains one of these parts.
ADVICE = {
    ("fusion", "flash-attn", "transformer-impl", "DDP-impl", "overlap-", "num-workers"): Message(
        "it only tunes Megatron's speed, so remove it"
    ),
    ("recompute-activations",): Message(
        "it is selective; --checkpoint-activations recomputes whole blocks"
    ),
    ("tensorboard",): Message("event files are always written, to tensorboard/ under --save"),
    ("capacity", "token-drop"): Message("Stoker's MoE drops no token, and pads no expert"),
    ("shared-expert",): Message("Stoker's MoE has no shared expert"),
    ("z-loss", "jitter", "expert-bias", "bias-update"): Message(
        "Stoker's routers are balanced by --moe-aux-loss-coeff alone"
    ),
    ("group-topk", "router-num-groups", "topk-scaling", "limited-devices"): Message(
        "Stoker's routers take the top experts of a plain softmax"
    ),
    ("latent", "lora-rank"): Message("Stoker has no latent attention or latent experts"),
    ("mtp-",): Message("Stoker predicts one token at a time"),
    ("rotary-interleaved",): Message("Stoker's RoPE pairs the two halves of a head"),
    ("rampup-",): Message("the global batch is the same for a whole run"),
    ("mock-data",): Message("give a token store as --data-path"),
}

# These flags are accepted but not used, grouped by the reason. One that ends in = takes a value,
# and one that ends in + takes several.
_UNUSED_BY_REASON = {
    Message("only Megatron's speed or memory would change"): """
        --sequence-parallel --tp-comm-overlap --overlap-grad-reduce --overlap-param-gather
        --overlap-param-gather-with-optimizer-step --no-overlap-p2p-communication
        --overlap-cpu-optimizer-d2h-h2d --use-torch-optimizer-for-cpu-offload
        --outer-dp-sharding-strategy= --init-model-with-meta-device --use-cpu-initialization
        --ddp-bucket-size= --DDP-impl= --use-mcore-models --transformer-impl= --use-flash-attn
        --attention-backend= --no-masked-softmax-fusion --no-bias-gelu-fusion
        --no-bias-swiglu-fusion --no-bias-dropout-fusion --no-rope-fusion
        --no-gradient-accumulation-fusion --no-persist-layer-norm --cross-entropy-loss-fusion
        --cross-entropy-fusion-impl= --moe-grouped-gemm --moe-token-dispatcher-type=
        --moe-permute-fusion --moe-router-fusion --moe-enable-deepep --moe-flex-dispatcher-backend=
        --expert-tensor-parallel-size= --manual-gc --manual-gc-interval=
        --empty-unused-memory-level= --num-workers= --no-mmap-bin-files --data-cache-path=
        --no-create-attention-mask-in-dataloader --fp8-param-gather
    """,
    Message("a pipeline runs 1F1B with one stage per rank, and balances its stages itself"): """
        --num-layers-per-virtual-pipeline-stage= --num-virtual-stages-per-pipeline-rank=
        --microbatch-group-size-per-virtual-pipeline-stage= --pipeline-model-parallel-layout=
        --decoder-first-pipeline-num-layers= --decoder-last-pipeline-num-layers=
        --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split
    """,
    Message("context ranks always exchange heads, by all-to-all"): """
        --cp-comm-type+ --hierarchical-context-parallel-sizes+
    """,
    Message("Stoker chooses where to round, and how to scale for fp8"): """
        --grad-reduce-in-bf16 --accumulate-allreduce-grads-in-fp32 --attention-softmax-in-fp32
        --moe-router-dtype= --fp8-amax-history-len= --fp8-amax-compute-algo=
    """,
    Message("the model trains the same either way"): "--apply-layernorm-1p",
    Message("the loss is always the mean over a step's tokens"): "--calculate-per-token-loss",
    Message("the tokenizer gives the size of the vocabulary"): "--vocab-size=",
    Message("checkpoints, logs and event files are Stoker's own, under --save"): """
        --ckpt-format= --auto-detect-ckpt-format --async-save --tensorboard-dir=
        --tensorboard-log-interval= --log-throughput --log-timers-to-tensorboard
        --log-memory-to-tensorboard --log-validation-ppl-to-tensorboard --moe-per-layer-logging
        --wandb-exp-name= --profile --profile-step-start= --profile-step-end=
    """,
    Message("--load gives only weights, and a run that resumes keeps all of its state"): """
        --no-load-optim --no-load-rng
    """,
    Message(
        "a run goes on until its last step, or until it is stopped"
    ): "--exit-duration-in-mins=",
}
_NARGS = {"=": 1, "+": "+"}

# Flag -> (why it is not used, argparse's `nargs` or None for a switch).
UNUSED = {
    word.rstrip("=+"): (reason, _NARGS.get(word[-1]))
    for reason, words in _UNUSED_BY_REASON.items()
    for word in words.split()
}


KNOWN = (*DIRECT, *SWITCHES, *INDIRECT, *LIMITED, *UNUSED, *RENAMED)

# The same flags mean different things in different versions of Megatron. These are the versions,
# oldest first, each with the spellings that no later version takes.
VERSIONS = {
    "1.1": ("--batch-size", "--warmup", "--model-parallel-size", "--min-scale"),
    "2": ("--checkpoint-activations", "--checkpoint-num-layers", "--data-impl"),
    "current": (),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    for spelling in KNOWN:
        options = _argparse_options(RENAMED.get(spelling, spelling))
        if spelling in RENAMED:
            options["help"] = Message("This is another spelling of {flag}.", flag=RENAMED[spelling])
        if spelling in REQUIRED:
            options["help"] += Message(" It is required.")
        parser.add_argument(spelling, dest=spelling, default=argparse.SUPPRESS, **options)


def _argparse_options(flag: str) -> dict[str, Any]:
    if flag in DIRECT:
        name, default = DIRECT[flag]
        note = "" if default is None else Message(" Default: {default:g}.", default=default)
        return {"metavar": "VALUE", "help": _sets(name) + note}
    if flag in SWITCHES:
        name, value, _ = SWITCHES[flag]
        help_text: str = Message("This sets {name} to {value}.", name=name, value=value)
        return {"action": "store_true", "help": help_text}
    if flag in UNUSED:
        reason, nargs = UNUSED[flag]
        options = {"nargs": nargs, "metavar": "VALUE"} if nargs else {"action": "store_true"}
        return {"help": Message("Not used, since {reason}.", reason=reason), **options}
    if flag in LIMITED:
        help_text = Message("Stoker supports only these values.")
        return {"metavar": "|".join(LIMITED[flag]), "help": help_text}
    kind, help_text = INDIRECT[flag]
    if kind is bool:
        return {"action": "store_true", "help": help_text}
    options = {"nargs": "+"} if kind is list else {"type": kind}
    return {"metavar": "VALUE", "help": help_text, **options}


def read_flags(parsed: Mapping[str, Any], unknown: Sequence[str]) -> Flags:
    """Returns the Megatron flags among the parsed arguments, checked and in current spelling."""
    _refuse_unsupported(parsed, unknown)
    flags: dict[str, Any] = {}
    for spelling in filter(parsed.__contains__, KNOWN):
        flag, value = RENAMED.get(spelling, spelling), parsed[spelling]
        if flag in flags:
            raise StokerError(
                "{spelling} and {flag} are spellings of one flag. Give one of them.",
                spelling=spelling,
                flag=flag,
            )
        if flag in DIRECT:
            origin = Message("{flag}, which is ", flag=spelling)
            (value,) = parse_settings({DIRECT[flag][0]: value}, origin).values()
        flags[flag] = value
    present = {*flags, "--train-iters"} if "--train-samples" in flags else flags
    if missing := [every_spelling(flag) for flag in REQUIRED if flag not in present]:
        raise StokerError(
            "These flags have no default, and are missing: {missing}.",
            missing=Message(", ").join(missing),
        )
    return flags


def every_spelling(flag: str) -> str:
    older = [Message(" (or {flag})", flag=old) for old, new in RENAMED.items() if new == flag]
    return Message().join([flag, *older])


def _refuse_unsupported(parsed: Mapping[str, Any], unknown: Sequence[str]) -> None:
    """Reports all refused flags at once, so that fixing a script takes one try."""
    names = [word.split("=")[0] for word in unknown if word.startswith("--")]
    lines = [Message("{flag}: {advice}", flag=f, advice=_advice(f)) for f in dict.fromkeys(names)]
    if unknown and not unknown[0].startswith("--"):
        stray = Message("{word}: it is neither a flag nor the value of one", word=unknown[0])
        lines.insert(0, stray)
    for spelling, value in parsed.items():
        allowed = LIMITED.get(RENAMED.get(spelling, spelling))
        if allowed and value not in allowed:
            lines.append(
                Message(
                    "{flag} {value}: it can only be {allowed}",
                    flag=spelling,
                    value=value,
                    allowed=Message(" or ").join(allowed),
                )
            )
    if lines:
        listed = Message().join("\n  " + line for line in lines)
        raise StokerError("Stoker cannot honour these, and ignores no flag:{listed}", listed=listed)


def _advice(flag: str) -> str:
    for parts, advice in ADVICE.items():
        if any(part in flag for part in parts):
            return advice
    if close := difflib.get_close_matches(flag, KNOWN, n=1, cutoff=0.85):
        return Message("did you mean {flag}?", flag=close[0])
    return Message("--help lists the flags that it takes")


def notes_on_unused(flags: Collection[str]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for flag in filter(flags.__contains__, UNUSED):
        by_reason.setdefault(UNUSED[flag][0], []).append(flag)
    return [
        Message("Not used, since {reason}: {flags}.", reason=reason, flags=" ".join(names))
        for reason, names in by_reason.items()
    ]


class Choice(NamedTuple):
    """A value that Stoker chose, and the reason to show the user."""

    value: str
    reason: str


def choose_version(requested: str | None, spellings: Collection[str]) -> Choice:
    if requested:
        return Choice(requested, Message("as given"))
    for version, old_spellings in VERSIONS.items():
        for flag in old_spellings:
            if flag in spellings:
                return Choice(version, Message("since later versions have no {flag}", flag=flag))
    return Choice("current", Message("since no flag has an older spelling"))
