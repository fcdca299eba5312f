"""Tool calls and reasoning, token for token against Transformers' `apply_chat_template`."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
from support import tune_words
from transformers import AutoTokenizer

from stoker.config.settings import DataSettings
from stoker.data.column_template import BadRow
from stoker.data.examples.encoding import Encoder
from stoker.data.examples.shapes import Shapes
from stoker.data.examples.templates import template_for
from stoker.data.prompt_format import set_prompt_format
from stoker.data.tokenizer import open_tokenizer

# Tools in the system turn, results in a user turn, and reasoning only after the last question.
QWEN3_STYLE = r"""{%- if tools %}{{ '<|im_start|>system\n' }}
{%- for tool in tools %}{{ tool | tojson }}{% endfor %}{{ '<|im_end|>\n' }}{% endif %}
{%- set asked = namespace(last=0) %}
{%- for m in messages %}
{%- if m.role == 'user' %}{% set asked.last = loop.index %}{% endif %}{% endfor %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {{- '<|im_start|>user\n<tool_response>\n' + m.content + '\n</tool_response>' }}
  {%- else %}{{ '<|im_start|>' + m.role + '\n' }}
    {%- if loop.index > asked.last and (m.reasoning_content or loop.last) %}
      {{- '<think>\n' + (m.reasoning_content or '') + '\n</think>\n\n' }}
    {%- endif %}{{ m.content }}
    {%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>
    {%- endfor %}
  {%- endif %}{{ '<|im_end|>\n' }}
{%- endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
# Tools in the first question, a call in place of the text, with a start and an end of its own.
LLAMA3_STYLE = r"""{%- for m in messages %}
  {{- '<|im_start|>' + ('ipython' if m.role == 'tool' else m.role) + '\n\n' }}
  {%- if loop.first and tools %}{{ tools | tojson(indent=4) }}{% endif %}
  {%- if 'tool_calls' in m %}<|python_tag|>{{ m.tool_calls[0].function | tojson }}<|eom_id|>
  {%- elif m.role == 'tool' %}{{ m.content | tojson }}<|im_end|>
  {%- else %}{{ m.content | trim }}<|im_end|>{% endif %}
{%- endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n\n' }}{% endif %}"""
NO_TOOLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLED = {"name": "weather", "arguments": {"city": "北京", "days": 1.5}}
CALL, RESULT = json.dumps(CALLED, ensure_ascii=False), '{"sky": "晴"}\n'
QUESTION, ANSWER = {"role": "user", "content": "天气?"}, {"role": "assistant", "content": "Sunny"}


def messages(called=CALLED, **more):
    calls = [{"type": "function", "function": called}]
    call = {"role": "assistant", "content": "", "tool_calls": calls, **more}
    return [QUESTION, call, {"role": "tool", "content": RESULT}, ANSWER]


@pytest.fixture
def encode(tokenizer, tmp_path):
    """A row's ids and loss mask, and Transformers' tokenizer with the template that is saved."""

    def run(template, row, **changes):
        tokenizer.backend.add_special_tokens(
            ["<|im_start|>", "<|im_end|>", "<|python_tag|>", "<|eom_id|>"]
        )
        tokenizer.chat_template, data = template, DataSettings(format="chat", **changes)
        set_prompt_format(tokenizer, data)
        tokenizer.chat_template = template_for(tokenizer).full_source
        tokenizer.save(tmp_path)
        encoder = Encoder(template_for(open_tokenizer(tmp_path)))
        turns = Shapes(data).turns(row, ())[0]
        return *encoder.encode(turns), AutoTokenizer.from_pretrained(tmp_path)

    return run


HERMES = f"<think>\nHm\n</think>\n\n<tool_call>\n{CALL}\n</tool_call>"
TRAINED = {
    QWEN3_STYLE: f"<think>\nHm\n</think>\n\n<tool_call>{CALL}</tool_call><|im_end|>"
    "<think>\n\n</think>\n\nSunny<|im_end|>",
    LLAMA3_STYLE: f"<|python_tag|>{CALL}<|eom_id|>Sunny<|im_end|>",
    NO_TOOLS: f"{HERMES}<|im_end|>Sunny<|im_end|>",
    None: f"{HERMES}<|endoftext|>Sunny<|endoftext|>",
}
each_template = pytest.mark.parametrize(
    "template", TRAINED, ids=["qwen3", "llama3", "plain", "default"]
)


@each_template
def test_calls_are_trained_and_results_are_not(encode, template):
    chat = messages() if template == LLAMA3_STYLE else messages(reasoning_content="Hm")
    ids, mask, theirs = encode(template, {"messages": chat, "tools": TOOLS})
    expected = theirs.apply_chat_template(chat, tools=TOOLS)["input_ids"]
    assert ids.tolist() == expected[: len(ids)]
    assert not theirs.decode(expected[len(ids) :]).strip()
    assert theirs.decode(ids[mask]) == TRAINED[template]
    assert all(word in theirs.decode(ids[~mask]) for word in ("properties", "晴"))


def test_a_template_with_its_own_form_is_left_as_it_is(encode):
    assert encode(QWEN3_STYLE, {"messages": messages()})[2].chat_template == QWEN3_STYLE


def sharegpt(*roles):
    texts = QUESTION["content"], CALL, RESULT, ANSWER["content"]
    return [{"from": role, "value": text} for role, text in zip(roles, texts, strict=True)]


AS_TEXT = CALLED | {"arguments": json.dumps(CALLED["arguments"])}
FORMS = {
    "openai": {"messages": messages(AS_TEXT, content=None), "tools": TOOLS},
    "openai's older": {
        "messages": [
            QUESTION,
            {"role": "assistant", "function_call": AS_TEXT},
            {"role": "function", "content": RESULT},
            ANSWER,
        ],
        "functions": [FUNCTION],
    },
    "llama-factory": {
        "conversations": sharegpt("human", "function_call", "observation", "gpt"),
        "tools": json.dumps([FUNCTION]),
    },
    "ms-swift": {
        "messages": sharegpt("user", "tool_call", "tool_response", "assistant"),
        "tools": json.dumps(TOOLS),
    },
    "llama-factory's parts": {
        "messages": [
            QUESTION | {"loss_weight": 0.0},
            {"role": "assistant", "content": [{"type": "tool_call", "value": CALL}]},
            {"role": "tool", "content": [{"type": "text", "value": RESULT}]},
            ANSWER | {"loss_weight": 1.0},
        ],
        "tools": json.dumps(TOOLS),
    },
    "minimind's older": {
        "conversations": [{"role": "system", "content": "", "functions": TOOLS}, *messages()]
    },
    "minimind": {
        "conversations": [
            {"role": "system", "content": "", "tools": json.dumps(TOOLS)},
            *messages(tool_calls=f"[{CALL}]"),
        ]
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_turns(form):
    shapes = Shapes(DataSettings(format="chat"))
    assert shapes.turns(FORMS[form], ()) == shapes.turns(
        {"messages": messages(), "tools": TOOLS}, ()
    )


def test_reasoning_may_be_a_part_of_the_content(check):
    parts = [{"type": "reasoning", "value": "Hm"}, {"type": "text", "value": "Sunny"}]
    ((_, trained),), _ = check("a.json", [{"messages": [QUESTION, ANSWER | {"content": parts}]}])
    assert trained == "<think>\nHm\n</think>\n\nSunny<|endoftext|>"


def test_calls_in_turns_of_their_own_join_the_text_before_them(check):
    question, call, result, answer = sharegpt("user", "tool_call", "tool_response", "assistant")
    row = {"messages": [question, answer, call, call, result, result, answer]}
    ((context, trained),), _ = check("a.json", [row])
    assert (
        trained
        == "Sunny" + f"\n<tool_call>\n{CALL}\n</tool_call>" * 2 + "<|endoftext|>Sunny<|endoftext|>"
    )
    assert (context.count("<tool_response>"), context.count("### User")) == (2, 2)


@each_template
def test_a_call_of_weight_0_is_context(encode, template):
    ids, mask, theirs = encode(template, {"messages": messages(weight=0)})
    assert "北京" in theirs.decode(ids[~mask])
    assert "北京" not in theirs.decode(ids[mask])


@pytest.mark.parametrize(("parse", "forged"), [(False, 0), (True, 4)])
def test_a_spelling_stays_text_in_calls_tools_and_reasoning(encode, parse, forged):
    text = "<|python_tag|>\ufdd2"
    chat = messages({"name": "f", "arguments": {text: [text]}}, reasoning_content=text)
    row = {"messages": chat, "tools": [{"name": text}]}
    ids, _, theirs = encode(QWEN3_STYLE, row, parse_special_tokens=parse)
    assert theirs.convert_ids_to_tokens(ids).count("<|python_tag|>") == forged
    assert theirs.decode(ids).count(text) == 4


def test_what_a_template_omits_is_counted(check, tokenizer):
    tokenizer.backend.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|eom_id|>"])
    tokenizer.chat_template = LLAMA3_STYLE
    rows = [
        {"messages": messages(**more)} for more in ({}, {"thinking": "Hm"}, {"content": "Wait"})
    ]
    assert check("a.json", rows)[1].counts == {"split": 1, "lost_text": 1}


def test_a_call_that_the_template_leaves_out_is_refused(encode):
    question, call, result, answer = messages()
    row = {"messages": [question, call | {"tool_calls": call["tool_calls"] * 2}, result, answer]}
    with pytest.raises(BadRow, match="leaves out a tool call"):
        encode(LLAMA3_STYLE, row)


OPEN_ENDED = ("glm4moe",)  # It writes no token after the last answer.


@pytest.mark.parametrize(
    "name",
    [
        *("qwen3", "qwen3_instruct_2507", "qwen3_coder", "qwen2_5"),
        *("llama3_1", "llama3_2", *OPEN_ENDED),
    ],
)
def test_real_templates_that_keep_earlier_turns(encode, tokenizer, name):
    if (trl := importlib.util.find_spec("trl")) is None:
        pytest.skip("TRL, which ships the templates, is not installed")
    source = Path(trl.origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()
    source = source.replace("strftime_now(", "(")  # Ours would print a fixed date.
    tokenizer.backend.add_special_tokens(sorted(set(re.findall(r"<\|\w+\|>", source))))
    tokenizer.backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tools = [{"type": "function", "function": FUNCTION | {"description": "Looks up"}}]
    question, call, result, answer = messages()
    count = 1 if name.startswith("llama") else 2
    call["tool_calls"] *= count
    chat = [question, call, *[result] * count, answer, question, answer]
    ids, mask, theirs = encode(source, {"messages": chat, "tools": tools})
    expected = theirs.apply_chat_template(chat, tools=tools)["input_ids"]
    expected += [tokenizer.end_id] if name in OPEN_ENDED else []
    assert ids.tolist() == expected[: len(ids)]
    assert not theirs.decode(expected[len(ids) :]).strip()
    trained = theirs.decode(ids[mask])
    assert (trained.count("北京"), trained.count("Sunny")) == (count, 2)
    assert not re.search("晴|天气|Looks up", trained)
    assert ("<|observation|>" in trained) == (name in OPEN_ENDED)


def test_a_run_shows_its_calls_and_serves_the_form_that_it_learned(stoker, base, run, tmp_path):
    rows = [{"messages": [QUESTION, ANSWER]}, FORMS["llama-factory"]]
    (data := tmp_path / "tools.json").write_text(json.dumps(rows))
    words = tune_words(base, data, run, {"train.seq_len": None, "train.steps": 1, "eval.tokens": 0})
    shown = stoker(*words)
    assert f"⟦<tool_call>\\n{CALL}\\n</tool_call><|endoftext|>⟧" in shown.out
    assert "train.seq_len is 512" in shown.out + shown.err
    stoker(*words, "--train.steps", 2)
    theirs = AutoTokenizer.from_pretrained(run / "tokenizer")
    assert CALL in theirs.apply_chat_template(messages(), tools=TOOLS, tokenize=False)


@pytest.mark.slow
def test_real_tool_chats_need_no_flag(stoker, base, run, shared):
    data = shared / "data" / "tool_chats.json"
    out = stoker(
        "finetune", "--model.init_from", base, "--data.path", data, "--out", run, "--train.steps", 2
    ).out
    assert "⟦<tool_call>" in out
    assert "broken" not in json.loads((run / "data.json").read_text())["rows"]["training"]["counts"]
