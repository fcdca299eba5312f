"""Writing a model as one GGUF file for llama.cpp, with a Modelfile for Ollama beside it."""

import contextlib
import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as TensorType
from gguf import LlamaFileType
from torch import Tensor

from stoker import console, files
from stoker.console import tr
from stoker.convert.gguf_mark import GGUF, add_mark, fill_in_checksum
from stoker.convert.gguf_model import add_settings, architecture_of, context_length, gguf_tensors
from stoker.convert.gguf_vocabulary import read_vocabulary
from stoker.convert.modelfile import MODELFILE, modelfile_of, modelfile_text
from stoker.convert.served_prompt import ServedPrompt
from stoker.data.examples.templates import stop_ids
from stoker.data.tokenizer import Tokenizer
from stoker.errors import StokerError, writing_to
from stoker.inference.options import advises_greedy
from stoker.model.decoder import Decoder
from stoker.model.loading import Weights
from stoker.outputs import Inputs, require_writable

DTYPES = {
    "fp16": (TensorType.F16, LlamaFileType.MOSTLY_F16),
    "bf16": (TensorType.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (TensorType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
    "fp32": (TensorType.F32, LlamaFileType.ALL_F32),
}
# Ollama sets memory aside for all of its context at once.
MOST_OLLAMA_CONTEXT = 8192
_VOCABULARY_BYTES_A_TOKEN = 64


def require_writable_gguf(out: Path, inputs: Inputs | None = None) -> None:
    if not out.name.isprintable():
        raise StokerError(f"A Modelfile cannot name {out.name!r}. Choose another --out.")
    require_writable(out, GGUF, inputs)
    require_writable(modelfile_of(out), MODELFILE, inputs)


def write_gguf(out: Path, model: Decoder, tokenizer: Tokenizer, dtype: str | None) -> None:
    if (dtype := dtype or "fp16") not in DTYPES:
        raise StokerError(f"A GGUF file cannot be {dtype}. Set --dtype to {', '.join(DTYPES)}.")
    require_writable_gguf(out)
    settings, (tensor_type, file_type) = model.settings, DTYPES[dtype]
    architecture, prompt = architecture_of(settings), ServedPrompt(tokenizer)
    vocabulary = read_vocabulary(tokenizer, settings.vocab_size, prompt.opens_with_token)
    stops, sampling = stop_ids(tokenizer), _sampling(tokenizer)

    writer = gguf.GGUFWriter(None, architecture.name)
    add_mark(writer)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_settings(writer, settings, architecture)
    vocabulary.add_to(writer)
    _add_prompting(writer, prompt, stops)
    _add_sampling(writer, sampling)
    size = _add_tensor_index(writer, gguf_tensors(model, architecture), tensor_type)
    size += _VOCABULARY_BYTES_A_TOKEN * settings.vocab_size
    files.require_space(out, size, "the model", "choose another --out")

    context = min(context_length(settings, architecture), MOST_OLLAMA_CONTEXT)
    if settings.rope_scaling == "longrope":
        context = min(context, settings.rope_context or context)
    stop_texts = [tokenizer.decode([stop]) for stop in stops]
    go_template = prompt.go()
    modelfile = modelfile_text(out.name, go_template, stop_texts, context, sampling)
    _write(out.resolve(), writer, gguf_tensors(model, architecture), tensor_type)
    files.write_text(modelfile_of(out).resolve(), modelfile)
    _note_limits(architecture.name, vocabulary.split, has_go_template=go_template is not None)
    written = console.size(out.stat().st_size)
    console.say(
        tr(
            f"Exported {out} ({dtype}, {written}) for llama.cpp, and {modelfile_of(out)} "
            "for Ollama.",
            f"已导出 {out}（{dtype}，{written}）供 llama.cpp 使用，以及 {modelfile_of(out)} "
            "供 Ollama 使用。",
        )
    )


def _note_limits(architecture: str, split: str | None, has_go_template: bool) -> None:
    if architecture == "qwen3" and split != "qwen2":
        console.note(
            tr(
                "Ollama may split any Qwen3 model's text as Qwen does, and this tokenizer "
                "differs. llama.cpp follows the file.",
                "Ollama 可能对所有 Qwen3 模型都按 Qwen 的规则切分文本，与这个分词器不同。"
                "llama.cpp 以文件为准。",
            )
        )
    if not has_go_template:
        console.note(
            tr(
                "The Modelfile has no TEMPLATE, since this chat template moves or rewrites earlier "
                "turns. llama.cpp runs the template itself; for Ollama, add the base model's.",
                "这个对话模板会移动或改写之前的轮次，因此 Modelfile 中没有 TEMPLATE。"
                "llama.cpp 会直接运行原模板；使用 Ollama 时请补上基座模型的 TEMPLATE。",
            )
        )


def _add_prompting(writer: gguf.GGUFWriter, prompt: ServedPrompt, stops: list[int]) -> None:
    tokenizer = prompt.tokenizer
    writer.add_chat_template(prompt.jinja())
    # Given none, llama.cpp takes an ordinary token. In training the end token precedes a document.
    writer.add_bos_token_id(tokenizer.end_id if tokenizer.start_id is None else tokenizer.start_id)
    writer.add_add_bos_token(prompt.adds_start)
    writer.add_eos_token_id(tokenizer.end_id)
    writer.add_add_eos_token(False)
    if tokenizer.pad_id is not None:
        writer.add_pad_token_id(tokenizer.pad_id)
    writer.add_array("tokenizer.ggml.eos_token_ids", stops)  # Ollama's key
    others = [stop for stop in stops if stop != tokenizer.end_id]
    for add, stop in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(stop)
    if unnamed := " ".join(tokenizer.decode([stop]) for stop in others[2:]):
        console.note(
            tr(
                f"llama.cpp reads three end tokens from a file, so it may not stop at {unnamed}.",
                f"llama.cpp 只从文件读取三个结束 token，遇到 {unnamed} 时可能不会停止。",
            )
        )


def _sampling(tokenizer: Tokenizer) -> dict[str, Any]:
    advised = {key: each for key, each in tokenizer.sampling_defaults.items() if each is not None}
    return advised | {"temperature": 0.0} if advises_greedy(advised) else advised


def _add_sampling(writer: gguf.GGUFWriter, sampling: dict[str, Any]) -> None:
    for name, add in (
        ("temperature", writer.add_sampling_temp),
        ("top_k", writer.add_sampling_top_k),
        ("top_p", writer.add_sampling_top_p),
        ("min_p", writer.add_sampling_min_p),
        ("repetition_penalty", writer.add_sampling_penalty_repeat),
    ):
        if name in sampling:
            add(sampling[name])


def _type_of(name: str, values: Tensor, wanted: TensorType) -> TensorType:
    if values.ndim == 1 or name == "position_embd.weight":
        return TensorType.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return TensorType.F16 if values.size(-1) % block else wanted


def _add_tensor_index(writer: gguf.GGUFWriter, tensors: Weights, wanted: TensorType) -> int:
    """Returns the bytes that the tensors will take."""
    total, matrices = 0, []
    for name, values in tensors:
        kind = _type_of(name, values, wanted)
        size = math.prod(gguf.quant_shape_to_byte_shape(values.shape, kind))
        writer.add_tensor_info(name, values.shape, np.dtype(np.float32), size, kind)
        total += size
        matrices += [] if kind == TensorType.F32 else [kind]
    if fallen := sum(kind != wanted for kind in matrices):
        console.note(
            tr(
                f"{fallen} of {len(matrices)} matrices stay in fp16: q8_0 needs rows whose length "
                "is a multiple of 32.",
                f"{len(matrices)} 个矩阵中有 {fallen} 个保持 fp16：q8_0 要求行长是 32 的倍数。",
            )
        )
    return total


class _PlainlyWritten(np.ndarray):
    """NumPy's own `tofile` reports a full disk without its error number."""

    def tofile(self, file: Any) -> None:  # type: ignore[override]
        file.write(self.data)


def _write(out: Path, writer: gguf.GGUFWriter, tensors: Weights, wanted: TensorType) -> None:
    """One tensor at a time, so that the model is never in memory twice."""
    out.parent.mkdir(parents=True, exist_ok=True)
    partial = files.partial_path(out)
    try:
        with writing_to(out), contextlib.closing(writer):
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, values in tensors:
                encoded = _encoded(name, values, _type_of(name, values, wanted))
                writer.write_tensor_data(encoded.view(_PlainlyWritten))
        fill_in_checksum(partial)
        files.publish(partial, out)
    finally:
        partial.unlink(missing_ok=True)


def _encoded(name: str, values: Tensor, kind: TensorType) -> np.ndarray:
    values = values.to("cpu", torch.float32).contiguous()
    if not values.isfinite().all():
        raise StokerError(f"{name} has values that are not finite. Export an earlier checkpoint.")
    if kind == TensorType.F16 and values.abs().max() > torch.finfo(torch.float16).max:
        raise StokerError(f"{name} has values too large for fp16. Use --dtype bf16.")
    return gguf.quantize(values.numpy(), kind)
