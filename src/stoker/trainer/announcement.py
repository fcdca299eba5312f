"""The summary that a run prints before its first step."""

from rich.cells import set_cell_size

from stoker import console
from stoker.config.presets import active_parameter_count, parameter_count
from stoker.config.settings import ModelSettings, Settings
from stoker.console import tr
from stoker.convert.huggingface_config import export_family, why_not_exportable
from stoker.distributed.layout import Layout
from stoker.extras import note_missing
from stoker.model.lora import adapter_parameter_count
from stoker.objectives.objective import Description
from stoker.optim.schedules import peak_factor, warmup_steps


def announce(settings: Settings, description: Description, layout: Layout) -> None:
    model, notes = settings.model, list(description.notes)
    parameters = console.count(parameter_count(model))
    lines = {
        tr("Model", "模型"): tr(
            f"{model.arch}, {parameters} parameters: {model.layers} layers, "
            f"width {model.width}, {model.heads} heads, vocabulary {model.vocab_size:,}",
            f"{model.arch}，{parameters} 个参数：{model.layers} 层，"
            f"宽度 {model.width}，{model.heads} 个注意力头，词表 {model.vocab_size:,}",
        ),
        tr("Mix", "专家"): _experts(model) if model.experts else "",
        "LoRA": _lora(settings) if settings.lora.rank else "",
        tr("Data", "数据"): description.data,
        tr("Run", "训练"): description.run,
        tr("Rate", "学习率"): _rate(settings),
        tr("Device", "设备"): layout.describe(),
        tr("Normal", "正常值"): description.normal,
    }
    for label, line in lines.items():
        if line:
            console.say(set_cell_size(label, 7) + line)
    if export_family(model) is None and not model.query_layer:
        why = why_not_exportable(model)
        notes.append(
            tr(
                f"{why} It will train and generate, but not export.",
                f"{why.zh}它可以训练和生成，但不能导出。",
            )
        )
    if settings.schedule.warmup > settings.train.steps:
        notes.append(
            tr(
                "The warm-up is longer than the run, so the rate never reaches its peak.",
                "预热比整个训练还长，学习率到不了峰值。",
            )
        )
    for note in notes:
        console.note(note)
    note_missing("tensorboard", "plotly")


def _experts(model: ModelSettings) -> str:
    active = console.count(active_parameter_count(model))
    return tr(
        f"{model.experts} experts a layer, {model.active_experts} of them for each token: "
        f"{active} parameters active",
        f"每层 {model.experts} 个专家，每个 token 使用 {model.active_experts} 个："
        f"激活 {active} 个参数",
    )


def _lora(settings: Settings) -> str:
    trained = console.count(adapter_parameter_count(settings.model, settings.lora))
    line = tr(
        f"rank {settings.lora.rank}: {trained} parameters train, the rest is frozen",
        f"秩 {settings.lora.rank}：训练 {trained} 个参数，其余冻结",
    )
    return line + (tr(" in 4 bits", "并以 4 位存储") if settings.lora.quantize == "nf4" else "")


def _rate(settings: Settings) -> str:
    optim, schedule = settings.optim, settings.schedule
    warmup = warmup_steps(schedule, settings.train.steps)
    line = tr(
        f"{optim.name} at {optim.lr:g}, {schedule.name} schedule, {warmup:,g} steps of warm-up",
        f"{optim.name}，{optim.lr:g}，{schedule.name} 曲线，预热 {warmup:,g} 步",
    )
    if (factor := peak_factor(schedule, settings.train.steps)) < 0.99:
        line += tr("; the true peak is ", "；实际峰值为 ") + f"{optim.lr * factor:.3g}"
    return line
