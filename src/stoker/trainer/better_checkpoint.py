"""Saying when the checkpoint in use is not the best model that its run has seen."""

from stoker import console
from stoker.checkpoint.checkpoints import Checkpoint, Checkpoints
from stoker.console import Text, tr


def note_better_checkpoint(used: Checkpoint) -> None:
    """The model that the run began from competes too."""
    best = next(iter(Checkpoints(used.path.parent).by_loss()), used)
    state = used.state()
    loss, lowest = state.get("val_loss"), best.state().get("val_loss")
    if lowest is None:
        return
    name, sign = Text("validation loss", "验证损失"), 1
    if "answers" in state.get("objective", {}):  # GRPO's loss is minus its reward.
        name, sign = Text("validation reward", "验证奖励"), -1

    def shown(value: float) -> str:
        return f"{0 + sign * value:.3f}"

    at_first = state.get("validation", {}).get("first_loss")
    if at_first is not None and not lowest <= at_first:
        console.note(
            tr(
                f"The base model is better than every checkpoint of this run: its {name} is "
                f"{shown(at_first)}, and the nearest, step {best.step:,}, has {shown(lowest)}. "
                "Keep using the base, or train again with a lower --optim.lr or other data.",
                f"基座模型比这次训练的所有检查点都好：它的{name.zh}为 {shown(at_first)}，"
                f"最接近的第 {best.step:,} 步为 {shown(lowest)}。请继续使用基座模型，"
                "或调低 --optim.lr、更换数据后重新训练。",
            )
        )
    elif loss is not None and not loss <= lowest:
        console.note(
            tr(
                f"The best checkpoint is step {best.step:,}, with {name} {shown(lowest)}; step "
                f"{used.step:,} has {shown(loss)}. To generate from it or export it: "
                "--checkpoint best.",
                f"最好的检查点在第 {best.step:,} 步，{name.zh} {shown(lowest)}；"
                f"第 {used.step:,} 步为 {shown(loss)}。"
                "生成或导出时加上 --checkpoint best 即可使用它。",
            )
        )
