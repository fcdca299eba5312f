"""What share of LLaMA-Factory's and Axolotl's own example configs does Stoker run?

    python -m benchmarks.foreign_configs LLAMA_FACTORY_CHECKOUT AXOLOTL_CHECKOUT

Every YAML file under `examples/` that names a model and a training set is a candidate. `excluded`
picks the text-only SFT, pretraining and DPO ones that need no other engine, by their own keys and
without asking Stoker. Each then trains two steps in this process, with only these changes:

- The model is a tiny Llama with a chat template, or a Mixtral if the example adapts experts. If it
  has none of the modules that the example chooses to train, one that it has is added.
- A data set on the hub becomes local rows, with the columns that the example describes.
- A step is four sequences of at most 512 tokens, on one device, with no tracker.
"""

import argparse
import collections
import contextlib
import io
import json
import os
import re
import tempfile
from pathlib import Path

import yaml

ROWS = 200
LLAMA_MODULE = re.compile(r"((self_attn|mlp)\.)?([qkvo]|gate|up|down)_proj")
TEMPLATE = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)
# Keys that hand the run to KTransformers, Megatron, HyperParallel, Ray or vLLM.
ENGINE_KEYS = re.compile(
    r"use_(kt|mca|megatron_bridge|hyper_parallel|ray)|ray_\w+|vllm|tensor_model_parallel_size"
)
MEDIA_KEYS = re.compile(r"processor_type|skip_prepare_dataset|(image|video|audio)_\w+")


def candidates(checkout):
    for path in sorted((checkout / "examples").rglob("*.y*ml")):
        config = yaml.safe_load(path.read_bytes())
        has_model = config.keys() & {"model_name_or_path", "base_model", "model"}
        has_data = config.keys() & {"dataset", "datasets", "pretraining_dataset", "train_dataset"}
        if has_model and has_data:
            yield path, config


def excluded(config, checkout):
    """Returns why the example is outside the measure, or None."""
    on = [key for key, value in config.items() if value]
    if "train_dataset" in config or any(map(ENGINE_KEYS.fullmatch, on)):
        return "another engine"  # `train_dataset` is the mark of LLaMA-Factory's `v1` engine.
    if (
        config.get("stage", "sft") not in ("pt", "sft", "dpo")
        or config.get("rl") not in (None, "dpo", "ipo", "orpo", "simpo")
        or {"reward_model", "process_reward_model", "diffusion"} & set(on)
        or not config.get("do_train", True)
    ):
        return "another objective"
    columns = [entry.get("columns", {}) for entry in dataset_info(config, checkout).values()]
    has_media = any(names.keys() & {"images", "videos", "audios"} for names in columns)
    return "not text alone" if has_media or any(map(MEDIA_KEYS.fullmatch, on)) else None


def dataset_info(config, checkout):
    if "dataset" not in config:
        return {}
    info = json.loads((checkout / "data/dataset_info.json").read_bytes())
    names = [name.strip() for name in config["dataset"].split(",")]
    return {name: info[name] for name in names if name in info}


def write_model(folder, configs, is_moe=False):
    """The tokenizer has every start and end token that an example names, as its model would."""
    import tokenizers
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    named = [config.get(key) for config in configs for key in ("special_tokens", "tokens")]
    named = [tokens for tokens in named if isinstance(tokens, dict)]
    special = {
        tokens[key] for tokens in named for key in ("bos_token", "eos_token") if key in tokens
    }
    texts = [json.dumps(row) for row in stand_in_rows({})]
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(texts, vocab_size=400, show_progress=False)
    backend.add_special_tokens(["<|eod|>", "<|open|>", "<|close|>", *sorted(special)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
        eos_token="<|eod|>",
        chat_template=TEMPLATE,
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "mixtral" if is_moe else "llama",
        num_key_value_heads=2,
        vocab_size=len(tokenizer),
        num_hidden_layers=1,
        bos_token_id=None,
        eos_token_id=None,
        **shape,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def stand_in_rows(entry, is_dpo=False):
    """Yields rows in the form that an entry of Axolotl's `datasets` describes."""
    fields = entry.get("message_property_mappings", {})
    role = entry.get("message_field_role", fields.get("role", "role"))
    content = entry.get("message_field_content", fields.get("content", "content"))
    user, assistant = ("human", "gpt") if role == "from" else ("user", "assistant")
    kind = str(entry.get("type", "pretrain"))
    for n in range(ROWS):
        question, answer = f"What is {n} and {n}?", f"It is {2 * n}."
        asked = {role: user, content: question}
        good, bad = ({role: assistant, content: text} for text in (answer, "No idea."))
        messages = entry.get("field_messages", "messages")
        if is_dpo and kind == "chat_template.default":
            yield {messages: [asked], "chosen": good, "rejected": bad}
        elif is_dpo:
            yield {"prompt": question, "chosen": [asked, good], "rejected": [asked, bad]}
        elif kind == "chat_template":
            yield {messages: [asked, good]}
        elif kind in ("completion", "pretrain"):
            yield {entry.get("field", entry.get("text_column", "text")): (question + answer) * 20}
        else:
            yield {"instruction": question, "input": "Add." * (n % 2), "output": answer}


def with_stand_ins(config, model, folder):
    config = dict(config)
    for key in ("model_name_or_path", "base_model", "tokenizer_config"):
        if key in config:
            config[key] = str(model)
    config.pop("revision_of_model", None)  # It is part of the model's name.
    targets, unfrozen = config.get("lora_target_modules"), config.get("unfrozen_parameters")
    if isinstance(targets, str):  # The stand-in has no vision tower to lie beside.
        config["lora_target_modules"] = targets.replace("language_model.", "")
    elif targets and not any(map(LLAMA_MODULE.fullmatch, targets)):
        config["lora_target_modules"] = [*targets, "q_proj"]
    if unfrozen and not any("lm_head" in pattern for pattern in unfrozen):
        config["unfrozen_parameters"] = [*unfrozen, "lm_head"]
    for key in ("datasets", "pretraining_dataset", "test_datasets"):
        for number, entry in enumerate(config.get(key) or ()):
            file = folder / f"{key}-{number}.jsonl"
            rows = stand_in_rows(entry, bool(config.get("rl")))
            file.write_text("".join(json.dumps(row) + "\n" for row in rows))
            entry["path"] = str(file)
            for part_of_name in ("name", "data_files", "revision"):
                entry.pop(part_of_name, None)
    return config


def with_local_data(config, checkout, folder):
    """For LLaMA-Factory, whose demo files are real. The few data sets on the hub are Alpaca's."""
    entries = dataset_info(config, checkout)
    if all("file_name" in entry for entry in entries.values()):
        return {}
    (folder / "rows.json").write_text(json.dumps(list(stand_in_rows({"type": "alpaca"}))))
    for entry in entries.values():
        entry.pop("hf_hub_url", None)
        name = entry.get("file_name")
        entry["file_name"] = str(checkout / "data" / name) if name else "rows.json"
    (folder / "dataset_info.json").write_text(json.dumps(entries))
    return {"dataset_dir": str(folder)}


def run(config, checkout, model, folder):
    """Returns the error's lines, or none if the example ran, and the keys noted as approximate."""
    from stoker import cli
    from stoker.config.foreign import translate

    config = with_stand_ins(config, model, folder) | with_local_data(config, checkout, folder)
    (file := folder / "config.yaml").write_text(yaml.safe_dump(config))
    words = ["train", "--config", file, "--out", folder / "run", "--train.steps", 2]
    words += ["--data.cache", model.parent / "cache", "--log.trackers", "--log.sample_tokens", 0]
    words += ["--log.every", 1]
    words += [
        word for axis in ("tensor", "context", "expert") for word in (f"--parallel.{axis}", 1)
    ]
    words += ["--parallel.shard_size", 0, "--train.seq_len", 512, "--train.batch_size", 4]
    errors = io.StringIO()
    with contextlib.chdir(checkout), contextlib.redirect_stdout(io.StringIO()):
        with contextlib.redirect_stderr(errors):
            try:
                status = cli.main(list(map(str, words)))
            except Exception as error:
                return [f"CRASH {error!r}"], []
        if status:
            lines = errors.getvalue().rpartition("Error: ")[2].strip().splitlines()
            return [line.strip() for line in lines[1:] or lines], []
        differences = translate(config, {}, {}, "train", 1).differences
    return [], [text.split()[0].rstrip(":") for text in differences]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkouts", nargs=2, type=lambda text: Path(text).resolve())
    parser.add_argument("--only", default="", help="Run only the files whose path matches this.")
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    summary = []
    for checkout in arguments.checkouts:
        found = [pair for pair in candidates(checkout) if re.search(arguments.only, str(pair[0]))]
        reasons = collections.Counter(excluded(config, checkout) for _, config in found)
        chosen = [(path, config) for path, config in found if not excluded(config, checkout)]
        ran, approximate = 0, collections.Counter()
        with tempfile.TemporaryDirectory() as scratch:
            models = {is_moe: Path(scratch, f"model-{is_moe}") for is_moe in (False, True)}
            for is_moe, model in models.items():
                write_model(model, [config for _, config in chosen], is_moe)
            for number, (path, config) in enumerate(chosen):
                (folder := Path(scratch, str(number))).mkdir()
                model = models[bool(config.get("lora_target_parameters"))]
                problems, keys = run(config, checkout, model, folder)
                ran += not problems
                approximate.update(keys)
                for problem in problems:
                    print(f"{path.relative_to(checkout)}: {problem}", flush=True)
        del reasons[None]
        summary.append((ran, len(chosen)))
        print(f"\n{checkout.name}: {ran} of {len(chosen)} run. Excluded: {dict(reasons)}")
        print(f"Keys followed with a noted difference: {dict(approximate)}\n")
    ran, total = map(sum, zip(*summary, strict=True))
    print(f"In all: {ran} of {total} run ({ran / max(total, 1):.0%}).")


if __name__ == "__main__":
    main()
