"""What this processor is good at."""

import torch

from stoker import torch_compat

_PROCESSOR = torch_compat.cpu_description()
_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)

# Without these instructions, a bf16 matrix product is 10 to 100 times slower than in fp32.
HAS_BF16 = _HAS_ONEDNN and ("avx512_bf16" in _PROCESSOR or "amx_bf16" in _PROCESSOR)
# On AMD's processors, MKL gives a single row to a single thread and leaves AVX-512 unused.
IS_AMD = "AMD" in _PROCESSOR
ONEDNN_BEATS_MKL = IS_AMD and _HAS_ONEDNN
