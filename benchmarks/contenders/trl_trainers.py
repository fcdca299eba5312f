"""TRL's SFTTrainer, DPOTrainer or GRPOTrainer, on Stoker's tokens and in Stoker's order."""

import json

import datasets
import peft
import transformers
import trl

from benchmarks.contenders.job import ON_GPU, Clock, read_job
from benchmarks.contenders.rewards import checksum

job, clock = read_job(), Clock()


class Timed(transformers.TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        lengths = trainer._metrics["train"].get("completions/mean_length", [None])
        clock.end_step(answer_tokens=lengths[-1])


class DPOTrainer(trl.DPOTrainer):
    def _prepare_dataset(self, dataset, *_):
        return dataset  # It would cut a long pair in another place.

    def compute_ref_log_probs(self, *arguments):
        with clock.reference_pass():
            return super().compute_ref_log_probs(*arguments)


rows = json.loads((job.folder / "examples.json").read_text())
tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
options = {
    "output_dir": job.folder / "trl",
    "max_steps": job.steps,
    "learning_rate": job.rate,
    "optim": "adamw_torch_fused",
    "bf16": job.bf16,
    "use_cpu": not ON_GPU,
    "torch_compile": job.compiled,
    "dataloader_pin_memory": ON_GPU,
    "logging_strategy": "no",
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    **job.trl,
}
options["gradient_accumulation_steps"] = job.batch_size // options["per_device_train_batch_size"]
model = transformers.AutoModelForCausalLM.from_pretrained(
    job.model,
    dtype=options.pop("weights", "float32"),
    attn_implementation=options.pop("attention", "sdpa"),
)
if job.objective == "sft":
    adapters = peft.LoraConfig(
        r=job.lora_rank, lora_alpha=2 * job.lora_rank, target_modules="all-linear"
    )
    settings = trl.SFTConfig(
        dataset_kwargs={"skip_prepare_dataset": True}, max_length=None, **options
    )
    dataset = datasets.Dataset.from_list(rows)
    trainer = trl.SFTTrainer(model, settings, None, dataset, None, tokenizer, peft_config=adapters)
elif job.objective == "dpo":
    for row in rows:  # for length grouping
        row["length"] = len(
            row["prompt_ids"] + max(row["chosen_ids"], row["rejected_ids"], key=len)
        )
    settings = trl.DPOConfig(max_length=job.seq_len, **options)
    trainer = DPOTrainer(
        model, None, settings, None, datasets.Dataset.from_list(rows), None, tokenizer
    )
else:
    prompts = [tokenizer.decode(row["prompt_ids"]) for row in rows]
    assert tokenizer(prompts).input_ids == [row["prompt_ids"] for row in rows]
    settings = trl.GRPOConfig(
        num_generations=job.group_size, max_completion_length=job.new_tokens, **options
    )
    dataset = datasets.Dataset.from_dict({"prompt": prompts})
    trainer = trl.GRPOTrainer(model, checksum, settings, dataset, processing_class=tokenizer)
trainer.add_callback(Timed())
trainer.train()
