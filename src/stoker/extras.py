"""Libraries that may be missing, and so are imported only when they are needed."""

import importlib
from types import ModuleType

from stoker import console
from stoker.console import Text, tr
from stoker.errors import StokerError

# For each library that only adds an output: a module that shows that it works, and what is lost.
_OUTPUTS = {
    "plotly": ("plotly", Text("the report has no charts", "报告里没有图表")),
    "rouge-score": ("rouge_score.rouge_scorer", Text("ROUGE is left out", "不计算 ROUGE")),
    "sacrebleu": ("sacrebleu.metrics", Text("BLEU is left out", "不计算 BLEU")),
    "tensorboard": (
        "tensorboard.compat.proto.event_pb2",
        Text("the metrics go to no event file", "指标不会写入事件文件"),
    ),
}


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    return import_needed(module, purpose, f"'stoker[{extra}]'")


def import_needed(module: str, purpose: str, requirement: str = "") -> ModuleType:
    """`purpose` begins the message, as in "QLoRA". `requirement` is pip's name, if it differs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        cause = "" if error.name == module else f" ({error})"
        raise StokerError(
            f"{purpose} needs {module}{cause}: pip install {requirement or module}"
        ) from None


def is_usable(library: str) -> bool:
    try:
        importlib.import_module(_OUTPUTS[library][0])
    except Exception:  # Beside the wrong protobuf or NumPy, an import fails in other ways too.
        return False
    return True


def note_missing(*libraries: str) -> None:
    """Says what will be left out for want of any of them."""
    for library in libraries:
        if not is_usable(library):
            lost, remedy = _OUTPUTS[library][1], f"pip install -U {library}"
            console.note(
                tr(
                    f"{library} cannot be imported, so {lost}. To get it: {remedy}",
                    f"无法导入 {library}，因此{lost.zh}。安装方法：{remedy}",
                )
            )
