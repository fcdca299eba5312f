"""Every answer is trained after the prompt that serves it, under each template that TRL ships."""

import importlib.util
import re
from pathlib import Path

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from stoker.config.settings import DataSettings
from stoker.convert.served_prompt import ServedPrompt
from stoker.data.examples.encoding import Encoder
from stoker.data.examples.template_inputs import with_row_kwargs
from stoker.data.examples.templates import stop_ids, template_for
from stoker.data.prompt_format import set_prompt_format
from stoker.data.tokenizer.huggingface import HuggingFaceTokenizer
from stoker.inference.text_generator import TextGenerator, prompt_to_turns

TRL = importlib.util.find_spec("trl")
FOLDER = Path(TRL.origin).with_name("chat_templates") if TRL else Path("absent")
QUICK = ("qwen3", "deepseek_r1_distill", "phi4_mini", "gemma", "glm4_7")
pytestmark = pytest.mark.skipif(TRL is None, reason="TRL ships the templates")

_SPECIAL = r"<\|[\w/\"]+\|?>|<\w+\|>|<｜[^｜<>]+｜>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
CITY = {"city": {"type": "string", "description": "Its name"}}
PARAMETERS = {"type": "object", "properties": CITY, "required": ["city"]}
FUNCTION = {"name": "forecast", "description": "Looks at clouds", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLED = {"name": "forecast", "arguments": {"city": "Bergen"}}
CALL = {"id": "a1b2c3d4e", "type": "function", "function": CALLED}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


PLAIN = [user("Tea?"), assistant("Gladly."), user(" Milk? "), assistant("A drop.")]
PLAIN += [user("Sugar?"), assistant("Never.")]
CALLING = [user("Rain?"), assistant("", tool_calls=[CALL])]
CALLING += [{"role": "tool", "name": "forecast", "tool_call_id": CALL["id"], "content": "Drizzle"}]
CHATS = {
    "plain": PLAIN,
    "system": [{"role": "system", "content": "Mind manners."}, *PLAIN],
    "padded": [user("Tea?"), assistant("\nGladly. \n"), user("Milk?"), assistant(" A drop.\n")],
    "reasoning": [
        *(user("Tea?"), assistant("Gladly.", reasoning_content="It is cold")),
        *(user("Milk?"), assistant("A drop.", reasoning_content="It is strong")),
    ],
    "inline": [user("Tea?"), assistant("<think>\nIt is cold\n</think>\n\nGladly.")],
    "tools": [*CALLING, assistant("Take a coat."), *PLAIN[:2]],
}


def tokenizers_with(source, special=()):
    """Ours and Transformers', with a token for each byte and for each of the template's tags."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(
        ["<s>", "</s>", *special, *sorted(set(re.findall(_SPECIAL, source)))]
    )
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    theirs = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    ours = HuggingFaceTokenizer(backend, "</s>", "<s>", add_start=True)
    ours.chat_template = theirs.chat_template = source
    set_prompt_format(ours, DataSettings(format="chat"))
    return ours, theirs


def real(name):
    # Training fixes the date, and Transformers prints today's.
    return (FOLDER / f"{name}.jinja").read_text().replace("strftime_now(", "(")


def answers_of(encoder, turns):
    """The prompt's ids and the answer's ids, for each stretch of loss in each example."""
    examples = encoder.template.examples(turns)
    for ids, mask in encoder.encode_all([example.pieces for example in examples]):
        edges = [index for index in range(1, len(ids)) if mask[index] != mask[index - 1]] + [
            len(ids)
        ]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            yield ids[:start].tolist(), ids[start:end].tolist()


def check_chat(ours, theirs, chat, tools, kwargs):
    encoder = Encoder(template_for(ours))
    turns = prompt_to_turns(chat, [], tools, kwargs)
    is_adapted = encoder.template.needs_full_source(turns)
    source = encoder.template.full_source if is_adapted else ours.chat_template
    places = [index for index, message in enumerate(chat) if message["role"] == "assistant"]
    for index, (prompt, answer) in zip(places, answers_of(encoder, turns), strict=True):
        served = theirs.apply_chat_template(
            chat[:index], tools, chat_template=source, add_generation_prompt=True, **kwargs
        )["input_ids"]
        assert ours.decode(prompt) == ours.decode(served)
        assert prompt == served
        assert (
            TextGenerator(None, ours).encode(prompt_to_turns(chat[:index], [], tools, kwargs))
            == served
        )
        text, message = ours.decode(answer), chat[index]
        stops = stop_ids(ours)
        assert [token in stops for token in answer] == [False] * (len(answer) - 1) + [True], text
        assert text.count(message["content"].rpartition("</think>")[2].strip() or "Bergen") == 1
        if "reasoning_content" in message or "</think>" in message["content"]:
            is_off = encoder.template.behaviour.markers.are_closed(ours.decode(prompt))
            assert text.count("It is") == (0 if is_off else 1), text
        last_turn = (ours.decode(prompt)[-30:] + text).split("<think>")
        assert all(part.count("</think>") == 1 for part in last_turn[1:]), last_turn
        assert not tools or "Looks at clouds" in ours.decode(prompt)
        assert all(
            m["content"].strip() in ours.decode(prompt)
            for m in chat[:index]
            if m["role"] != "assistant"
        )


def through_go(template, chat):
    """Runs the few forms that a Modelfile's template has."""
    constant = r'\{\{ "((?:[^"\\]|\\.)*)" \}\}'
    frames = re.findall(
        rf'\(eq \$last "(\w*)"\) \(eq .Role "(\w+)"\) \}}\}}(?:{constant})?', template
    )
    frames = {(before, role): text for before, role, text in frames}
    cue = re.search(rf'if eq \$last "user" \}}\}}(?:{constant})?', template)[1] or ""
    roles = ["", *(message["role"] for message in chat)]
    text = "".join(frames[roles[n], m["role"]] + m["content"] for n, m in enumerate(chat)) + cue
    return text.encode("latin-1", "backslashreplace").decode("unicode_escape")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.stem, marks=() if path.stem in QUICK else pytest.mark.slow)
        for path in sorted(FOLDER.glob("*.jinja"))
    ],
)
def test_answers_follow_the_prompts_that_serve_them(name):
    ours, theirs = tokenizers_with(real(name))
    for kind, chat in CHATS.items():
        check_chat(ours, theirs, chat, TOOLS if kind == "tools" else None, {})
    for thinks in True, False:
        for kind in "plain", "reasoning":
            check_chat(ours, theirs, CHATS[kind], None, {"enable_thinking": thinks})

    # A run saves the template with what it lacked, and must resume on the same tokens.
    saved, turns = tokenizers_with(real(name))[0], prompt_to_turns(CHATS["tools"], [], TOOLS, {})
    saved.chat_template = template_for(ours).full_source
    before, after = (list(answers_of(Encoder(template_for(t)), turns)) for t in (ours, saved))
    assert before == after and stop_ids(saved) == stop_ids(ours)

    served, chat = ServedPrompt(ours), [*PLAIN[:2], user("Cake?")]
    trained = ours.decode(TextGenerator(None, ours).encode(prompt_to_turns(chat, [], None, {})))
    options = {"add_generation_prompt": True, "tokenize": False}
    assert theirs.apply_chat_template(chat, chat_template=served.jinja(), **options) == trained
    if go := served.go():
        assert "<s>" * served.adds_start + through_go(go, chat) == trained


@pytest.mark.parametrize(
    ("name", "kind", "kwargs", "count"),
    [
        ("qwen3", "plain", {}, 1),
        ("qwen3", "plain", {"enable_thinking": False}, 3),
        ("qwen3", "reasoning", {}, 2),
        ("glm4moe", "system", {}, 1),
        ("phi4_mini", "tools", {}, 1),
    ],
)
def test_a_chat_is_split_only_where_the_template_rewrites_it(name, kind, kwargs, count):
    turns = prompt_to_turns(CHATS[kind], [], TOOLS if kind == "tools" else None, None)
    turns = with_row_kwargs(turns, {"chat_template_kwargs": kwargs})
    assert len(template_for(tokenizers_with(real(name))[0]).examples(turns)) == count


@pytest.mark.parametrize(
    ("name", "token"),
    [("glm4_7", "<|observation|>"), ("llama3_1", "<|eom_id|>"), ("gptoss", "<|call|>")],
)
def test_generation_stops_after_a_tool_call(name, token):
    ours, _ = tokenizers_with(real(name))
    assert ours.special_ids[token] in stop_ids(ours)
