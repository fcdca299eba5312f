"""The model families, by `model.arch`. Each is a `Family`: settings of the one decoder.

To add a model family:

1. Define its `Family` in this folder, usually as `replace(LLAMA, ...)`. `QWEN2` in `qwen.py` is
   a short example, and `family.py` explains each field.
2. Add it to `FAMILIES` below. Training, loading and Hugging Face export then work.
3. Add a case to `tests/convert/test_families.py`, which compares logits with Transformers.
4. For GGUF export, add it to `convert/gguf/model.py`: to `ARCHITECTURES` if llama.cpp has a model
   of that name, and otherwise to `_NEAREST_ARCHITECTURE`. Without that, Llama's is tried first.

Its `model_type` must be new, since that is how a `config.json` finds its family.

If it computes something that the decoder cannot, first add a field to `ModelSettings` in
`config/settings.py`, use it in `native/decoder.py`, and list it in `OPTIONAL_SETTINGS` in
`family.py`.
"""

from stoker.models.native.families.gemma3 import GEMMA3
from stoker.models.native.families.gpt2 import GPT2, PANGU
from stoker.models.native.families.llama import LLAMA, SMOLLM3
from stoker.models.native.families.mistral import MISTRAL, MIXTRAL, PHI3
from stoker.models.native.families.qwen import QWEN2, QWEN3, QWEN3_MOE

FAMILIES = {
    "qwen3": QWEN3,
    "qwen2": QWEN2,
    "llama": LLAMA,
    "gpt2": GPT2,
    "pangu": PANGU,
    "mistral": MISTRAL,
    "gemma3": GEMMA3,
    "phi3": PHI3,
    "smollm3": SMOLLM3,
    "qwen3_moe": QWEN3_MOE,
    "mixtral": MIXTRAL,
}
