"""A loss that starts too high, or stays too high."""

from collections.abc import Iterator

import numpy as np

from stoker.console import Text
from stoker.doctor.findings import Finding, Severity, Skipped
from stoker.doctor.logs.curves import Curves, Series
from stoker.doctor.symptoms import measures
from stoker.doctor.symptoms.measures import EXAMINE_SCRIPT, HIGHEST_UNIFORM_LOSS, causes

# Wide models at the usual N(0, 0.02) start up to 2.5 above ln(vocabulary).
SUSPECT_EXCESS, WRONG_EXCESS = 3.0, 6.0
FEWEST_STEPS, STEPS_TO_PASS_UNIGRAM, LONGEST_QUIET_WARMUP = 100, 500, 1000
# A fraction of the uniform loss. The unigram entropy of real text is seldom lower.
UNIGRAM_FRACTION = 0.6
FAR_ABOVE_UNIGRAM = 10.0

_BAD_START = causes(
    (
        "the head is tied to an embedding left at N(0, 1): initialise it with std 0.02",
        "输出层与保持 N(0, 1) 初始化的词嵌入共享权重：请改用标准差 0.02 初始化",
    ),
    (
        "the weights were loaded wrongly, or belong to another tokenizer",
        "权重加载有误，或与分词器不匹配",
    ),
    (
        "the logged loss is a sum over tokens or micro-batches, not a mean",
        "记录的损失是对 token 或微批次求和，而不是取平均",
    ),
    then=(f"{EXAMINE_SCRIPT} names the tensor.", f"{EXAMINE_SCRIPT} 可以指出是哪个张量。"),
)
_NO_LEARNING = causes(
    (
        "updates are lost: the rate is too low, or the weights are stored in 16 bits",
        "更新丢失：学习率过低，或权重以 16 位存储",
    ),
    ("parameters are frozen, or are in no optimizer", "参数被冻结，或没有交给优化器"),
    (
        "the initialisation, the labels or the loss is wrong, as with a softmax applied twice",
        "初始化、标签或损失函数有误，例如做了两次 softmax",
    ),
    then=measures.TELL_APART,
)
_NO_CONTEXT = causes(
    (
        "the rate is too high or the warm-up too short, and attention has collapsed",
        "学习率过高或预热过短，注意力已经坍缩",
    ),
    ("the labels do not line up with the inputs", "标签与输入没有对齐"),
    (
        "the blocks do not train, or their mask or positions are broken",
        "各层没有得到训练，或掩码、位置编码有误",
    ),
    then=measures.TELL_APART,
)


def initial_loss(curves: Curves) -> Iterator[Finding]:
    loss = measures.training_loss(curves, at_least=1)
    if not measures.shows_start(curves):
        raise Skipped("the log begins in the middle of the run", "日志从训练中途开始")
    first, step = float(loss.values[0]), int(loss.steps[0])
    uniform = curves.baselines.get("uniform_loss")
    excess = first - (uniform or HIGHEST_UNIFORM_LOSS)
    if excess > SUSPECT_EXCESS:
        bar = _uniform(uniform)
        message = Text(
            f"The first loss is {first:.2f}, at step {step:,}, and uniform guessing gives {bar}. "
            "The model starts out confidently wrong, and spends its steps undoing that.",
            f"第 {step:,} 步的首个损失是 {first:.2f}，而均匀猜测的损失{bar.zh}。"
            "模型一开始就错得很“自信”，训练步数都花在了纠正它上。",
        )
        severity: Severity = "error" if excess > WRONG_EXCESS else "warning"
        evidence = {"step": step, "loss": first, "uniform_loss": uniform}
        yield Finding("initial-loss", severity, message, _BAD_START, evidence)


def _uniform(uniform: float | None) -> Text:
    if uniform:
        return Text(f"{uniform:.2f}", f"是 {uniform:.2f}")
    most = f"{HIGHEST_UNIFORM_LOSS:.1f}"
    return Text(f"at most {most} with any usual vocabulary", f"在常见词表下至多是 {most}")


def plateau(curves: Curves) -> Iterator[Finding]:
    loss = measures.training_loss(curves, at_least=2)
    # Even a few points show a loss that is no better than guessing.
    is_sparse = len(loss) < measures.FEWEST_POINTS
    if _span(loss) < 0.9 * FEWEST_STEPS or (is_sparse and not _at_guessing(curves, loss)):
        raise Skipped("the run is too short to tell", "训练步数太少，无法判断")
    if (not is_sparse and measures.lasting_rise(curves)) or _is_warming_up(curves):
        return
    if finding := _at_guessing(curves, loss) or _unmoved(curves, loss) or _at_unigram(curves, loss):
        finding.evidence |= {
            "first_loss": float(loss.values[0]),
            "loss": measures.end_level(loss.values),
            "step": int(loss.steps[-1]),
            **curves.baselines,
        }
        yield finding


def _span(loss: Series) -> int:
    return int(loss.steps[-1] - loss.steps[0])


def _is_warming_up(curves: Curves) -> bool:
    rate = measures.finite(curves, "lr")
    if len(rate) < 2 or rate.steps[-1] > LONGEST_QUIET_WARMUP:
        return False
    return bool(rate.values[-1] > rate.values[: -max(len(rate) // 10, 1)].max())


def _at_guessing(curves: Curves, loss: Series) -> Finding | None:
    uniform, end = curves.baselines.get("uniform_loss"), measures.end_level(loss.values)
    end = min(end, float(loss.values[-1]))
    if end < 0.99 * (uniform or HIGHEST_UNIFORM_LOSS):
        return None
    bar, step = _uniform(uniform), loss.steps[-1]
    message = Text(
        f"After {step:,} steps the loss is {end:.2f}, and uniform guessing gives {bar}. A healthy "
        "run passes that within its first tens of steps: this model predicts nothing yet.",
        f"训练 {step:,} 步后损失为 {end:.2f}，而均匀猜测的损失{bar.zh}。"
        "正常的训练在最初几十步内就会低于它：这个模型还没有任何预测能力。",
    )
    return Finding("plateau", "error", message, _NO_LEARNING)


def _unmoved(curves: Curves, loss: Series) -> Finding | None:
    values, val = loss.values, measures.finite(curves, "val_loss").values
    if before := curves.baselines.get("val_loss_before_tuning"):
        val = np.append(before, val)
    level, (drop, chance) = float(np.median(values)), measures.fall(values)
    # So much noise could hide a healthy gain.
    if measures.has_fallen(values) or drop + chance > 0.12 * level:
        return None
    if not measures.shows_start(curves) or (len(val) > 1 and val[1:].min() < 0.995 * val[0]):
        return None
    severity: Severity = "warning"
    if level > UNIGRAM_FRACTION * curves.baselines.get("uniform_loss", HIGHEST_UNIFORM_LOSS):
        severity = "error"
    elif loss.steps[0] > 20 or drop > chance / 3:
        severity = "note"  # It may have gained before its first entry, or be gaining slowly.
    message = Text(
        f"The loss has stayed near {level:.2f} from step {loss.steps[0]:,} to {loss.steps[-1]:,}: "
        f"it changed by {-drop:+.3f}, and noise explains ±{chance:.3f}. Unless the model already "
        "knew this data, it is not learning.",
        f"从第 {loss.steps[0]:,} 步到第 {loss.steps[-1]:,} 步，损失一直在 {level:.2f} 附近："
        f"变化为 {-drop:+.3f}，而噪声就有 ±{chance:.3f}。"
        "除非模型早已学过这些数据，否则它没有在学习。",
    )
    return Finding("plateau", severity, message, _NO_LEARNING)


def _at_unigram(curves: Curves, loss: Series) -> Finding | None:
    if "val_loss_before_tuning" in curves.baselines and "unigram_entropy" not in curves.baselines:
        return None  # Token frequencies are no yardstick for answers to prompts.
    late, end = loss.values[len(loss) // 2 :], measures.end_level(loss.values)
    is_falling = measures.fall(late)[0] > 0.01 * end and end < FAR_ABOVE_UNIGRAM
    if _span(loss) < 0.9 * STEPS_TO_PASS_UNIGRAM or is_falling:
        return None
    unigram = curves.baselines.get("unigram_entropy")
    uniform = curves.baselines.get("uniform_loss", 10.8)
    if end < (0.98 * unigram if unigram else UNIGRAM_FRACTION * uniform):
        return None
    bar = Text(f"{unigram:.2f}") if unigram else Text("about 6 to 8", "6 到 8 左右")
    step = loss.steps[-1]
    message = Text(
        f"After {step:,} steps the loss is still {end:.2f}, and token frequencies alone "
        f"give {bar}. A model that uses context passes that within a few hundred steps.",
        f"训练 {step:,} 步后损失仍为 {end:.2f}，而仅凭词频的损失是 "
        f"{bar.zh}。会利用上下文的模型在几百步内就能低于它。",
    )
    return Finding("plateau", "error" if unigram else "warning", message, _NO_CONTEXT)
