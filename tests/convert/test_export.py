"""What goes in comes out: a base's tokens, defaults and files; dtypes, shards and the card."""

import json
import shutil

import gguf
import pytest
import safetensors.torch
import sentencepiece
import tokenizers
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from support import metric, slow, tune_words
from tokenizers import decoders, models, normalizers, pre_tokenizers
from torch.testing import assert_close
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    LlamaTokenizer,
)
from transformers.tokenization_utils_base import generate_merges

from stoker import load
from stoker.config.settings import DataSettings, TokenizerSettings
from stoker.convert.hf.model import Storage, write_model_folder
from stoker.data.examples.templates import stop_ids
from stoker.data.prompt_format import set_prompt_format
from stoker.data.tokenizer import open_tokenizer
from stoker.errors import StokerError
from stoker.models.loading import open_model

SPECIAL = ["<s>", "<|end|>", "<|eom|>", "<|eot|>", "<pad>"]
START, END, EOM, EOT, PAD = range(256, 261)
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: "
    "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|eom|>"
    "{% else %}{{ m.content }}<|eot|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TEXT = "Hello world 你好"


def read(path):
    return json.loads(path.read_text())


def byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return backend


def write_base(folder, model_type="llama", **generation):
    """As DeepSeek's: the class does not fit the file, and only the config adds the start token."""
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 261}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 128}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **shape, bos_token_id=START, eos_token_id=EOT)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    byte_level().save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True, "unk_token": None}
    config |= {"bos_token": "<s>", "eos_token": "<|eot|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


@pytest.mark.parametrize("verb", ["finetune", slow("dpo"), slow("grpo")])
def test_a_bases_tokens_and_defaults_survive(stoker, request, saved, run, out, verb):
    write_base(saved, eos_token_id=[END, EOM, EOT], pad_token_id=PAD, **SAMPLING)
    data = {"finetune": "pairs", "dpo": "preferences", "grpo": "prompts"}[verb]
    changes = {"train.steps": 1, "train.seq_len": 80, "eval.tokens": 100}
    if verb == "grpo":
        changes |= {"grpo.reward": "regex:a", "grpo.max_new_tokens": 4}
    stoker(*tune_words(saved, request.getfixturevalue(data), run, changes, verb))
    shutil.rmtree(saved)
    stoker("export", run, "--out", first := run.with_name("first"))
    stoker("export", first, "--out", out)

    for folder in first, out:
        generation = GenerationConfig.from_pretrained(folder).to_diff_dict()
        assert generation.items() >= SAMPLING.items()
        config = AutoConfig.from_pretrained(folder).to_dict()
        for saved_json in generation, config:
            assert (saved_json["eos_token_id"], saved_json["pad_token_id"]) == (
                [END, EOM, EOT],
                PAD,
            )
        assert read(folder / "config.json")["transformers_version"].startswith("5.")
    theirs = AutoTokenizer.from_pretrained(out)
    assert (theirs.pad_token, theirs.decode(theirs(TEXT).input_ids)) == ("<pad>", f"<s>{TEXT}")
    assert open_tokenizer(run).sampling_defaults == SAMPLING
    (out / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    assert gguf.SpecialVocab(out).add_special_token["bos"]  # by tokenizer.json alone
    assert read(first / "tokenizer_config.json")["add_bos_token"] is True
    if verb != "finetune":
        name = "val_reward_accuracy" if verb == "dpo" else "val_reward"
        assert (
            f"| {name} | 1 | {metric(run, name)[0][1]:.4f} |" in (first / "README.md").read_text()
        )


def test_a_class_that_does_not_fit_the_file_gives_way_to_it(saved):
    tokenizer = open_tokenizer(write_base(saved, "qwen2"))
    assert tokenizer.encode_prompt(TEXT) == [START, *byte_level().encode(TEXT).ids]
    (saved / "config.json").write_text('{"model_type": "gpt2"}')
    config = read(saved / "tokenizer_config.json") | {"tokenizer_class": "GemmaTokenizer"}
    (saved / "tokenizer_config.json").write_text(json.dumps(config))
    assert open_tokenizer(saved).encode(TEXT) == byte_level().encode(TEXT).ids


def test_generation_stops_at_each_end_token_of_the_base(saved):
    model = AutoModelForCausalLM.from_pretrained(write_base(saved))
    prompt = torch.tensor([[START, *byte_level().encode("a").ids]])
    first = model(prompt).logits[0, -1].argmax().item()
    assert first != EOT and load(saved).generate("a", max_new_tokens=3, temperature=0)
    write_base(saved, eos_token_id=[first, EOT])
    assert load(saved).generate("a", max_new_tokens=3, temperature=0) == ""


def test_the_end_of_a_tool_call_stops_and_a_stray_id_does_not(saved, capsys):
    tokenizer = open_tokenizer(write_base(saved, eos_token_id=2, pad_token_id=-1))
    assert "eos_token_id 2," in capsys.readouterr().err
    assert (stop_ids(tokenizer), tokenizer.pad_id) == ([EOT], None)
    set_prompt_format(tokenizer, DataSettings(format="chat"))
    assert stop_ids(tokenizer) == [EOM, EOT]
    assert stop_ids(open_tokenizer(saved, TokenizerSettings(end_token="<|end|>"))) == [EOT, END]


def test_an_old_model_has_its_defaults_in_its_config(saved):
    (write_base(saved) / "generation_config.json").unlink()
    (saved / "config.json").write_text(json.dumps(read(saved / "config.json") | {"top_k": 7}))
    assert open_tokenizer(saved).sampling_defaults == {"top_k": 7}


def test_a_sentencepiece_model_comes_out_with_the_added_tokens(saved, out, decoder):
    saved.mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT, "the cat sees a river"] * 3),
        model_prefix=str(saved / "tokenizer"),
        model_type="bpe",
        vocab_size=290,
        byte_fallback=True,
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(str(saved / "tokenizer.model"))
    vocabulary = {pieces.id_to_piece(n): n for n in range(290)}
    LlamaTokenizer(vocabulary, generate_merges(vocabulary), add_bos_token=True).save_pretrained(
        saved
    )
    open_tokenizer(saved, TokenizerSettings(add_tokens=["<new>"])).save(between := saved.parent)
    write_model_folder(out, decoder(vocab_size=291), open_tokenizer(between), None)
    assert (out / "tokenizer.model").read_bytes() == (saved / "tokenizer.model").read_bytes()
    assert read(out / "tokenizer_config.json")["added_tokens_decoder"]["290"]["content"] == "<new>"
    theirs = AutoTokenizer.from_pretrained(out)
    assert theirs(TEXT + "<new>").input_ids == [*pieces.encode(TEXT, add_bos=True), 290]
    assert theirs.unk_token == "<unk>"

    config = read(saved / "tokenizer_config.json") | {"add_bos_token": False}
    (saved / "tokenizer_config.json").write_text(json.dumps(config))
    assert open_tokenizer(saved).encode_prompt(TEXT) == pieces.encode(TEXT)


@pytest.mark.parametrize(
    ("part", "value", "back"),
    [
        ("pre_tokenizer", pre_tokenizers.Metaspace(), "Helloworld"),
        ("decoder", decoders.Fuse(), "HelloĠworld"),
        ("normalizer", normalizers.BertNormalizer(lowercase=True), None),
    ],
)
def test_a_tokenizer_that_garbles_text_is_refused(tmp_path, part, value, back):
    setattr(backend := byte_level(), part, value)
    backend.save(str(path := tmp_path / "tokenizer.json"))
    if back is None:
        assert open_tokenizer(path, TokenizerSettings(end_token="<|end|>")).end_id == END
        return
    with pytest.raises(StokerError, match=f"fails a round trip.*{back}"):
        open_tokenizer(path, TokenizerSettings(end_token="<|end|>"))
    (tmp_path / "tokenizer_config.json").write_text('{"stoker_version": 1, "eos_token": "<|end|>"}')
    assert open_tokenizer(tmp_path).end_id == END  # as a run of release 0.1 holds it


@pytest.mark.parametrize("unknown", ["?", None])
def test_a_small_alphabet_is_not_refused(tmp_path, unknown):
    vocabulary = {each: n for n, each in enumerate(["</s>", *"Helowrd thcasiv?"])}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token=unknown))
    backend.decoder = decoders.Fuse()
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = open_tokenizer(tmp_path / "tokenizer.json")
    assert tokenizer.encode("He") == [1, 2]
    if unknown is None:
        with pytest.raises(StokerError, match="would drop z"):
            tokenizer.encode("Hez")


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), slow("fp16", torch.float16)])
def test_shards_in_16_bits(stoker, base, out, name, dtype):
    stoker("export", base, "--out", out)
    whole = AutoModelForCausalLM.from_pretrained(out)
    assert (whole.dtype, whole.config.pad_token_id) == (torch.float32, None)
    stoker("export", base, "--out", out, "--dtype", name, "--max_shard_size", "25KB")
    shards = [safetensors.torch.load_file(file) for file in out.glob("*.safetensors")]
    sizes = [sum(tensor.nbytes for tensor in shard.values()) for shard in shards]
    assert len(sizes) > 2 and max(sizes) <= 25_000
    assert sum(sizes) == 2 * whole.num_parameters()
    rounded = AutoModelForCausalLM.from_pretrained(out).state_dict()
    assert_close(rounded, whole.to(dtype).state_dict(), rtol=0, atol=0)
    ours = open_model(str(out)).model.embedding.weight
    assert_close(ours, rounded["model.embed_tokens.weight"].float(), rtol=0, atol=0)


@pytest.mark.parametrize("arch", ["qwen3", "pangu"])
def test_a_value_beyond_fp16_is_an_error(decoder, out, arch):
    (model := decoder(arch=arch)).final_norm.weight.data[0] = 2.0**17
    with pytest.raises(StokerError, match=r"norm.weight .* 1.31e\+05.*--dtype bf16"):
        write_model_folder(out, model, None, None, Storage(torch.float16))
    assert not out.exists()
    write_model_folder(out, model, None, None, Storage(torch.bfloat16))
    expected = model.final_norm.weight.bfloat16().float()
    assert_close(open_model(str(out)).model.final_norm.weight, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--out a --dtype q8_0", "is for GGUF"),
        ("--out a.gguf --adapters", "merged model"),
        ("--out a.gguf --max_shard_size 1GB", "one file"),
        ("--out a --max_shard_size 5", "such as 500MB"),
    ],
)
def test_flags_that_do_not_fit_are_refused_first(stoker, flags, cause):
    assert cause in stoker("export", "absent", *flags.split(), status=2).err


@pytest.mark.slow
def test_the_card_has_the_checkpoints_own_scores_and_no_folders(stoker, base, pairs, run, out):
    odd = shutil.copy(pairs, run.with_name("问答 ``` <b>.csv"))
    changes = {"train.steps": 2, "eval.every": 1, "checkpoint.every": 1, "lora.rank": 2}
    stoker(*tune_words(base, odd, run, changes | {"data.cache": run.with_name("cache")}))
    with (run / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 1, "val_<i>a|*b*_accuracy": 0.25}) + "\n")
    first = run / "checkpoints/step-00000001"
    stoker("export", first, "--out", out, "--adapters", "--dtype", "bf16")
    stored = safetensors.torch.load_file(out / "adapter_model.safetensors")
    assert {tensor.dtype for tensor in stored.values()} == {torch.bfloat16}
    card = ModelCard.load(out / "README.md")
    assert (card.data.library_name, card.data.base_model) == ("peft", None)
    assert f"| val_loss | 1 | {metric(run, 'val_loss')[0][1]:.4f} |" in card.text
    assert "Rows in the training files: 90" in card.text and "rank: 2" in card.text
    assert run.parents[1].name not in card.content
    html = MarkdownIt().enable("table").render(card.text)
    assert "问答 ``` &lt;b&gt;.csv" in html
    assert "<td>val_&lt;i&gt;a|*b*_accuracy</td>\n<td>1</td>\n<td>0.2500</td>" in html
