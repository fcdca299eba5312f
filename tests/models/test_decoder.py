import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from stoker.data.batches import MicroBatch
from stoker.kernels.attention import Documents
from stoker.models.kv_cache import KVCache
from stoker.models.layers import WorkingWeights
from stoker.models.native.fast_path import for_inference, set_compute_dtype
from stoker.models.native.rope import rotation


@pytest.mark.parametrize("arch", ["qwen3", "gpt2", "pangu"])
def test_a_token_changes_only_what_follows_it(decoder, arch):
    model, tokens = decoder(arch=arch), torch.arange(12).repeat(2, 1)
    tokens[1, 7] = 50
    first, second = model(tokens)
    assert ((first - second).abs().amax(-1) > 1e-5).tolist() == [False] * 7 + [True] * 5


@pytest.mark.parametrize("changes", [{"kv_heads": 2}, {"arch": "gpt2"}, {"arch": "pangu"}])
def test_isolated_documents_equal_separate_ones(decoder, changes):
    model, lengths = decoder(**changes), [5, 1, 8]
    tokens = torch.randint(97, (1, 14))
    documents = Documents.of_lengths(lengths)
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    separate = torch.cat([model(part) for part in tokens.split(lengths, 1)], 1)
    assert_close(model(tokens, positions=positions, documents=documents), separate)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("places", [None, [0, 3, 4, 17]])
def test_decoder_loss_equals_cross_entropy_of_its_logits(decoder, tied, places):
    model = decoder(tied=tied)
    tokens, targets = torch.randint(97, (2, 9)), torch.randint(97, (18,))
    chosen = slice(None) if places is None else places
    flat = tokens.view(1, -1), targets[chosen], places and torch.tensor(places)
    ours = model.next_token_loss(MicroBatch(*flat, torch.arange(9).repeat(2)[None], Documents(9)))
    theirs = F.cross_entropy(model(tokens).flatten(0, 1)[chosen], targets[chosen], reduction="sum")
    assert_close(ours, theirs)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (ours, theirs)]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("arch", ["qwen3", "qwen2", "gpt2", "pangu"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.15)])
def test_inference_a_token_at_a_time_gives_the_logits_of_training(decoder, arch, dtype, tolerance):
    model, tokens = decoder(arch=arch, kv_heads=2), torch.arange(6)[None]
    expected, caches = model(tokens)[0], [KVCache() for _ in model.all_blocks()]
    for_inference(model, torch.device("cpu"), dtype)
    with torch.inference_mode():
        logits = torch.cat([model.next_logits(token, caches) for token in tokens.split(1, 1)])
    assert_close(logits.float(), expected, atol=tolerance, rtol=0)


def loss_and_gradients(model):
    tokens = torch.randint(97, (1, 65), generator=torch.Generator().manual_seed(0))
    positions = torch.arange(32).repeat(2)[None]
    loss = model.next_token_loss(
        MicroBatch(tokens[:, :-1], tokens[0, 1:], None, positions, Documents(32))
    )
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return loss, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("arch", ["qwen3", "qwen2", "gpt2", "pangu"])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_working_weights_follow_fp32(decoder, arch, fused, dtype):
    model = decoder(arch=arch, kv_heads=2)
    loss, gradients = loss_and_gradients(model)
    WorkingWeights(set_compute_dtype(model, dtype)).refresh()
    for block in model.all_blocks():
        block.attention.fuse_projections = block.mlp.fuse_projections = fused
    rounded_loss, rounded_gradients = loss_and_gradients(model)
    assert rounded_loss.dtype == rounded_gradients.dtype == torch.float32
    assert_close(rounded_loss, loss, rtol=2e-3, atol=0)
    assert 0 < (rounded_gradients - gradients).norm() < 0.05 * gradients.norm()


@pytest.mark.parametrize("arch", ["qwen3", "gpt2"])
def test_a_block_traces_as_one_graph(decoder, arch):
    model = decoder(arch=arch, kv_heads=2).train()
    turn = (
        rotation(torch.arange(6)[None], model.settings, torch.float32) if arch == "qwen3" else None
    )
    block, inputs = model.blocks[0], (torch.randn(2, 6, 32), turn, None, None)
    assert_close(torch.compile(block, backend="eager", fullgraph=True)(*inputs), block(*inputs))
