"""Sound parts for the example scripts: data, a tiny GPT, and training in three styles.

Each script swaps one part for a faulty or a suspicious one. Transformers and Lightning are
imported only where they are used, because they take seconds to load.
"""

import copy
import functools
import math
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>"]
PAD, EOS, BOS = 0, 1, 2
VOCAB, WIDTH, HEADS, LENGTH = 320, 64, 4, 64
BATCH, STEPS, WARMUP, RATE = 16, 300, 10, 2e-3
IGNORE = -100

torch.manual_seed(0)

# Data: a language in which every word is followed by one of four others.

WORDS = range(len(SPECIAL), VOCAB)
_orders = [random.Random(seed).sample(WORDS, len(WORDS)) for seed in range(4)]
FOLLOWERS = dict(zip(WORDS, zip(*_orders, strict=True), strict=True))


def documents(count=2400, shortest=52, longest=LENGTH, seed=10, end=(EOS,)):
    """Distinct lists of ids, each closed by `end`."""
    return [
        [*words, *end] for words in _words(count, shortest - len(end), longest - len(end), seed)
    ]


@functools.cache
def _words(count, shortest, longest, seed):
    rng = random.Random(seed)
    result = []
    for _ in range(count):
        words = [rng.choice(WORDS)]
        for _ in range(rng.randint(shortest, longest) - 1):
            words.append(rng.choice(FOLLOWERS[words[-1]]))
        result.append(words)
    return result


def packed(docs=None, length=LENGTH):
    """Documents joined and cut into full rows."""
    stream = [token for doc in docs or documents(shortest=20, longest=110) for token in doc]
    return [stream[i : i + length] for i in range(0, len(stream) - length + 1, length)]


def text(ids):
    return " ".join(SPECIAL[i] if i < len(SPECIAL) else f"w{i}" for i in ids)


def tokenizer(size=VOCAB, pad="<pad>", add_bos=False):
    """A Hugging Face tokenizer that reverses `text`."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({text([i]): i for i in range(size)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if add_bos:
        core.post_processor = processors.TemplateProcessing(
            single="<bos> $A", special_tokens=[("<bos>", BOS)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=pad, eos_token="<eos>", bos_token="<bos>"
    )


def collate(rows, pad=PAD, side="right"):
    """Pad to the longest row. The labels are not shifted yet, and leave the padding out."""
    rows = [torch.as_tensor(row) for row in rows]
    labels = pad_sequence(rows, batch_first=True, padding_value=IGNORE, padding_side=side)
    real = labels != IGNORE
    return {"input_ids": labels.where(real, pad), "attention_mask": real.long(), "labels": labels}


def collate_left(rows):
    batch = collate(rows, side="left")
    batch["labels"][:, 1:][batch["attention_mask"][:, :-1] == 0] = IGNORE  # Padding predicts none.
    return batch


def collate_documents(rows):
    """Packed rows that ask for isolation: positions restart after each end token."""
    tokens = torch.tensor(rows)
    starts = F.pad(tokens[:, :-1] == EOS, (1, 0), value=True)
    index = torch.arange(tokens.size(1))
    positions = index - (index * starts).cummax(1).values
    labels = tokens.masked_fill(starts, IGNORE)
    return {"input_ids": tokens, "position_ids": positions, "labels": labels}


def loader(rows=None, collate=collate, batch=BATCH, shuffle=True, **options):
    rows = packed() if rows is None else rows
    return DataLoader(rows, batch, shuffle, collate_fn=collate, drop_last=True, **options)


def take(data, count=STEPS):
    """`count` batches, over as many epochs as that needs."""
    epoch = 0
    while True:
        if isinstance(data.sampler, torch.utils.data.DistributedSampler):
            data.sampler.set_epoch(epoch)
        for batch in data:
            yield batch
            count -= 1
            if not count:
                return
        epoch += 1


# Models


class Block(nn.Module):
    def __init__(self, width=WIDTH, dropout=0.0):
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)
        self.dropout = nn.Dropout(dropout)

    def mix(self, q, k, v, allowed):
        return F.scaled_dot_product_attention(q, k, v, allowed)

    def attend(self, x, allowed, rotate=None):
        heads = self.qkv(self.before_attention(x)).unflatten(-1, (3 * HEADS, -1))
        q, k, v = heads.transpose(1, 2).chunk(3, dim=1)
        if rotate:
            q, k = rotate(q), rotate(k)
        return self.out(self.mix(q, k, v, allowed[:, None]).transpose(1, 2).flatten(2))

    def forward(self, x, allowed, rotate=None):
        x = x + self.dropout(self.attend(x, allowed, rotate))
        return x + self.dropout(self.down(F.gelu(self.up(self.before_mlp(x)))))


class GPT(nn.Module):
    """Two layers with learned positions. Override `allowed`, `embed` or `transform`."""

    def __init__(self, vocab=VOCAB, width=WIDTH, length=LENGTH, dropout=0.0, block=Block):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(vocab, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(block(width, dropout) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab, False)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def allowed(self, real, positions):
        """[batch, query, key]: the real keys so far, and the query itself so no row is empty."""
        itself = torch.eye(real.size(1), dtype=torch.bool)
        return (real[:, None, :] | itself).tril()

    def embed(self, tokens, positions):
        return self.embedding(tokens) + self.positions(positions)

    def transform(self, x, allowed):
        for block in self.blocks:
            x = block(x, allowed)
        return x

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        real = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).bool()
        if position_ids is None:
            position_ids = torch.arange(input_ids.size(1)).expand_as(input_ids)
        x = self.transform(self.embed(input_ids, position_ids), self.allowed(real, position_ids))
        return self.head(self.norm(x))


class RotaryGPT(GPT):
    """Rotary positions from a buffer of angles."""

    def __init__(self, length=LENGTH):
        super().__init__()
        del self.positions
        half = WIDTH // HEADS // 2
        angles = torch.outer(torch.arange(length), 1e4 ** -(torch.arange(half) / half))
        self.register_buffer("table", angles, persistent=False)

    def turns(self):
        return torch.exp(1j * self.table.float())

    def rotate(self, x):
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * self.turns()[: x.size(2)]).flatten(-2).type_as(x)

    def embed(self, tokens, positions):
        return self.embedding(tokens)

    def transform(self, x, allowed):
        for block in self.blocks:
            x = block(x, allowed, self.rotate)
        return x


@torch.no_grad()
def pretrained():
    """A GPT that already knows much of the language: its head is written down, not trained."""
    model = GPT()
    model.embedding.weight.mul_(5)
    features = model.norm(model.embedding.weight)
    for word, followers in FOLLOWERS.items():
        model.head.weight[list(followers)] += 0.06 * features[word]
    return model


class LoRA(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base
        self.lora_a = nn.Linear(base.in_features, rank, bias=False)
        self.lora_b = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, x):
        return self.base(x) + self.lora_b(self.lora_a(x))


def with_adapters(model):
    for block in model.requires_grad_(False).blocks:
        block.qkv = LoRA(block.qkv)
    return model


class Threaded(nn.DataParallel):
    """What nn.DataParallel does on two GPUs: a replica for each half of the batch, in a thread."""

    def forward(self, **batch):
        has_gradient = torch.is_grad_enabled()

        def call(half):
            with torch.set_grad_enabled(has_gradient):
                return _replica(self.module)(
                    **{k: v.tensor_split(2)[half] for k, v in batch.items()}
                )

        with ThreadPoolExecutor(2) as threads:
            return torch.cat(list(threads.map(call, (0, 1))))


def _replica(module):
    replica = module._replicate_for_data_parallel()
    replica._modules = {name: _replica(child) for name, child in module._modules.items()}
    for name, weight in module._parameters.items():
        setattr(replica, name, None if weight is None else weight.view_as(weight))
    return replica


def llama(**config):
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": HEADS}
    ids = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **shape, **ids, **config))


# Training


def logits(model, batch):
    return model(**{key: value for key, value in batch.items() if key != "labels"})


def shifted(scores, labels):
    """Flat scores, and the next token for each."""
    return scores[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten()


def loss(model, batch, **options):
    return F.cross_entropy(*shifted(logits(model, batch), batch["labels"]), **options)


def adamw(model, lr=RATE, **options):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr, **options)


def cosine(optimizer, steps=STEPS, warmup=WARMUP):
    def factor(step):
        if step < warmup:
            return (step + 1) / warmup
        return 0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (steps - warmup))

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def update(model, optimizer, schedule):
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()


def train(model, data=None, loss=loss, optimizer=None, schedule=None, steps=STEPS):
    """A hand-written loop."""
    optimizer = optimizer or adamw(model)
    schedule = schedule or cosine(optimizer, steps)
    for step, batch in enumerate(take(loader() if data is None else data, steps)):
        value = loss(model, batch)
        value.backward()
        update(model, optimizer, schedule)
        if step % 50 == 0:
            print(f"step {step} loss {value.item():.3f}", flush=True)


def steps(model, data=None, count=STEPS):
    """The same loop, which yields each step's number after taking it."""
    optimizer = adamw(model)
    schedule = cosine(optimizer, count, min(WARMUP, count // 4))
    for step, batch in enumerate(take(loader() if data is None else data, count), 1):
        loss(model, batch).backward()
        update(model, optimizer, schedule)
        yield step


def fit(model, data=None, loss=loss, lr=RATE, interval="step", validation=None, **options):
    """Train with Lightning."""
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return loss(self.model, batch)

        def validation_step(self, batch):
            self.log("validation_loss", loss(self.model, batch))

        def configure_optimizers(self):
            optimizer = adamw(self, lr)
            return [optimizer], [{"scheduler": cosine(optimizer), "interval": interval}]

    lightning.Trainer(
        accelerator="cpu",
        max_steps=STEPS,
        limit_val_batches=2 if validation else 0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    ).fit(Task(), loader() if data is None else data, validation)


def trainer(model, rows=None, collate=collate, tokenizer=None, validation=None, **options):
    """Train with the Transformers Trainer."""
    from transformers import Trainer, TrainingArguments

    defaults = {
        "per_device_train_batch_size": BATCH,
        "max_steps": STEPS,
        "warmup_steps": WARMUP,
        "learning_rate": RATE,
        "save_strategy": "no",
        "remove_unused_columns": False,
    }
    Trainer(
        model,
        TrainingArguments("output", use_cpu=True, report_to=[], **defaults | options),
        data_collator=collate,
        train_dataset=rows or packed(),
        eval_dataset=validation,
        processing_class=tokenizer,
    ).train()


def spawn(main, ranks=2):
    """Call `main(rank)` in each process of a new gloo group."""
    with tempfile.TemporaryDirectory() as folder:
        address = (Path(folder) / "rendezvous").as_uri()
        torch.multiprocessing.spawn(_join, (ranks, address, main), nprocs=ranks)


def _join(rank, ranks, address, main):
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=ranks)
    main(rank)
    dist.destroy_process_group()


def sharded():
    """This rank's share of the data."""
    rows = packed()
    return loader(rows, shuffle=False, sampler=torch.utils.data.DistributedSampler(rows))


# Other tasks

MASK = 3  # <unk> stands in for it
USER, ASSISTANT = text([VOCAB - 2]), text([VOCAB - 1])


def chat_tokenizer():
    result = tokenizer()
    header = f"{{{{ '{USER} ' if m.role == 'user' else '{ASSISTANT} ' }}}}"
    result.chat_template = (
        f"{{% for m in messages %}}{header}{{{{ m.content }}}} <eos> {{% endfor %}}"
        f"{{% if add_generation_prompt %}}{ASSISTANT} {{% endif %}}"
    )
    return result


def sentences(count=1200, shortest=10, longest=14, seed=20):
    """Lists of ids with no end token, and none of the two that open a turn."""
    rows = documents(count, shortest, longest, seed, end=())
    return [[min(token, VOCAB - 3) for token in row] for row in rows]


def exchanges():
    """Prompts and answers, as ids. Each prompt ends with the assistant's header."""
    pairs = zip(sentences(), sentences(seed=21), strict=True)
    return [([VOCAB - 2, *asked, EOS, VOCAB - 1], [*answer, EOS]) for asked, answer in pairs]


def collate_exchanges(pairs):
    batch = collate([prompt + answer for prompt, answer in pairs])
    for labels, (prompt, _) in zip(batch["labels"], pairs, strict=True):
        labels[: len(prompt)] = IGNORE
    return batch


def collate_masked(rows):
    batch = collate(rows)
    hidden = (torch.rand(batch["labels"].shape) < 0.15) & batch["attention_mask"].bool()
    batch["input_ids"] = batch["input_ids"].masked_fill(hidden, MASK)
    return batch | {"labels": batch["labels"].where(hidden, IGNORE)}


def collate_translation(pairs):
    sources, answers = map(collate, zip(*pairs, strict=True))
    return sources | {"labels": answers["labels"]}


def collate_classes(rows):
    return collate(rows) | {"labels": torch.tensor([row[1] % 3 for row in rows])}


def bert(head, **config):
    import transformers

    shape = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": HEADS}
    config = transformers.BertConfig(vocab_size=VOCAB, num_hidden_layers=2, **shape, **config)
    return getattr(transformers, f"BertFor{head}")(config)


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    shape = {"d_model": WIDTH, "d_kv": 16, "d_ff": 2 * WIDTH, "num_layers": 2, "num_heads": HEADS}
    return T5ForConditionalGeneration(
        T5Config(vocab_size=VOCAB, decoder_start_token_id=PAD, **shape)
    )


def own_loss(model, batch):
    return model(**batch).loss


def preferences():
    """A prompt, the chosen answer and the rejected one."""
    others = zip(exchanges(), sentences(seed=22), strict=True)
    return [(prompt, chosen, [*rejected, EOS]) for (prompt, chosen), rejected in others]


def collate_preferences(triples):
    return collate_exchanges([(each[0], each[side]) for side in (1, 2) for each in triples])


def log_probs(model, batch):
    """Of each row's answer."""
    nats = F.cross_entropy(*shifted(logits(model, batch), batch["labels"]), reduction="none")
    return -nats.view(len(batch["labels"]), -1).sum(1)


def dpo(model, reference=None, beta=0.1, collate=collate_preferences, rows=None):
    reference = reference or copy.deepcopy(model).eval()

    def dpo_loss(model, batch):
        with torch.no_grad():
            anchor = log_probs(reference, batch)
        chosen, rejected = (log_probs(model, batch) - anchor).chunk(2)
        return -F.logsigmoid(beta * (chosen - rejected)).mean()

    train(model, loader(rows or preferences(), collate, batch=8), dpo_loss)


def reinforce(model, reward, first_trained=6, baseline=True):
    """Samples eight tokens after prompts of six, in groups of four."""

    def policy_loss(model, prompts):
        rows = prompts.repeat_interleave(4, 0)
        with torch.no_grad():
            for _ in range(8):
                rows = torch.cat([rows, model(rows)[:, -1].softmax(1).multinomial(1)], 1)
        rewards = reward(rows[:, 6:]).view(-1, 4)
        advantages = (rewards - rewards.mean(1, keepdim=True) if baseline else rewards).flatten()
        labels = rows.masked_fill(torch.arange(14) < first_trained, IGNORE)
        return -(advantages * log_probs(model, {"input_ids": rows, "labels": labels})).mean()

    train(
        model,
        loader([row[:6] for row in sentences()], torch.tensor, batch=4),
        policy_loss,
        steps=40,
    )


def trl(method, rows, **options):
    """TRL's SFT, DPO or GRPO trainer with its own defaults, on a saved model."""
    import datasets
    import trl

    llama(pad_token_id=PAD).save_pretrained("base")
    chat_tokenizer().save_pretrained("base")
    rewards = {"reward_funcs": options.pop("reward")} if method == "GRPO" else {}
    peft = options.pop("peft_config", None)
    config = getattr(trl, f"{method}Config")(
        "output", use_cpu=True, bf16=False, report_to=[], max_steps=40, **options
    )
    data = datasets.Dataset.from_list(rows)
    getattr(trl, f"{method}Trainer")(
        "base", args=config, train_dataset=data, peft_config=peft, **rewards
    ).train()


def turn(role, ids):
    return [{"role": role, "content": text(ids)}]
