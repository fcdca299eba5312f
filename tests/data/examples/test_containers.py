"""The same rows give the same tokens, whatever holds them. pandas and `datasets` write them."""

import datetime
import json
import random
from decimal import Decimal

import numpy as np
import pytest

from stoker import StokerError
from stoker.config.settings import DataSettings, fill
from stoker.data.examples.building import ExampleBuilder
from stoker.data.examples.encoding import Encoder
from stoker.data.examples.preferences import PreferenceBuilder
from stoker.data.examples.prompts import PromptBuilder
from stoker.data.examples.questions import read_questions
from stoker.data.examples.store import write_examples
from stoker.data.examples.templates import template_for
from stoker.data.in_memory import json_lines
from stoker.data.pretrain.documents import Documents
from stoker.data.prompt_format import choose_format, choose_format_of, set_prompt_format
from stoker.data.readers.python_values import parse_literal
from stoker.data.sources import find_files

pd = pytest.importorskip("pandas")
pa = pytest.importorskip("pyarrow")
datasets = pytest.importorskip("datasets")
datasets.disable_progress_bars()

WORDS = (
    *("cat", "小猫", "it's", '"so"', "a,b", "x;y", "\\n", "one\ntwo", "a/b", "é", "🙂", "\t!"),
    *("007", "3.0", "None", "nan", "[1 2]", "{'k': 1}", "array([1])", "...", "dtype=object"),
)
TOOLS = {
    "tides": {"port": "string", "days": "integer"},
    "trains": {"days": "integer", "station": "string", "port": "string"},
    "tip": {"bill": "number", "round": "boolean"},
    "clock": {},
}


def text(rng):
    return " ".join(["so", *rng.choices(WORDS, k=rng.randint(1, 4))])


def says(role, content):
    return {"role": role, "content": content}


def exchanges(rng):
    return [says(role, text(rng)) for role in ("user", "assistant") * rng.randint(1, 2)]


def document(rng, n):
    return {"text": "['a', 'b']" if n == 0 else text(rng), "id": n}


def pair(rng, n):
    system = {"system": text(rng)} if n % 3 == 2 else {}
    return {"prompt": text(rng), "completion": rng.choice([text(rng), "['a', 'b']"]), **system}


def sum_with_gaps(rng, n):
    return {"question": text(rng), "answer": None if n == 1 else rng.randint(-5, 10**9)}


def chat(rng, n):
    messages = exchanges(rng)
    messages[-1] |= {"reasoning_content": text(rng)} if n % 2 else {}
    messages[1] |= {"weight": 0} if len(messages) > 2 else {}
    return {"messages": messages}


def with_history(rng, n):
    history = [[text(rng), text(rng)] for _ in range(n % 3)]
    return {"instruction": text(rng), "output": text(rng), "history": history}


def of_two_shapes(rng, n):
    return chat(rng, n) if n % 2 else pair(rng, n)


def tool_chat(rng, n):
    name = list(TOOLS)[n % len(TOOLS)]
    makers = {"string": text(rng), "integer": rng.randint(0, 9), "boolean": n % 2 == 0}
    makers["number"] = 20 if n < 4 else 7.25
    properties = {key: {"type": kind} for key, kind in TOOLS[name].items()}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    arguments = {key: makers[kind] for key, kind in TOOLS[name].items()}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    calling = says("assistant", "") | {"tool_calls": [call]}
    question, answer = exchanges(rng)[:2]
    return {
        "messages": [question, calling, says("tool", text(rng)), answer],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
    }


def preference(rng, n):
    *prompt, chosen = exchanges(rng)
    return {"prompt": prompt, "chosen": [chosen], "rejected": [says("assistant", "no")]}


def repeated_prompt(rng, n):
    question, chosen = exchanges(rng)[:2]
    sides = {"chosen": [question, chosen], "rejected": [question, says("assistant", "no")]}
    return {"prompt": question["content"], **sides, "source": "web"}


def prompt_with_columns(rng, n):
    return {
        "prompt": exchanges(rng)[:-1],
        "answer": text(rng),
        "nums": [rng.randint(-9, 999) for _ in range(rng.randint(1, 30))],
        "tests": [text(rng) for _ in range(n % 3)],
        "meta": {"weight": rng.randint(1, 9) + 0.5, "tags": [text(rng)]},
    }


def question(rng, n):
    choices = [f"{text(rng)} {letter}" for letter in "wxyz"[: rng.randint(2, 4)]]
    return {"question": text(rng), "choices": choices, "answer": n % 2}


def labelled_question(rng, n):
    row = question(rng, n)
    choices = {"text": row["choices"], "label": list("ABCD"[: len(row["choices"])])}
    return {"question": row["question"], "choices": choices, "answerKey": "AB"[n % 2]}


SHAPES = {
    document: Documents,
    **dict.fromkeys((pair, sum_with_gaps, chat, with_history), ExampleBuilder),
    **dict.fromkeys((of_two_shapes, tool_chat), ExampleBuilder),
    **dict.fromkeys((preference, repeated_prompt), PreferenceBuilder),
    prompt_with_columns: PromptBuilder,
    **dict.fromkeys((question, labelled_question), read_questions),
}


def dataset(rows, **options):
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row.get(name) for row in rows] for name in names}
    return datasets.Dataset.from_dict(columns, **options)


def as_json(rows):
    return dataset(rows, on_mixed_types="use_json")


def in_memory(rows, path, reader_version=3):
    path.write_text("".join(json_lines(rows, "data.path", reader_version)))


def as_lines(rows, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


CONTAINERS = {
    "array.json": lambda rows, path: path.write_text(json.dumps(rows)),
    "pandas.csv": lambda rows, path: pd.DataFrame(rows).to_csv(path),
    "pandas.tsv": lambda rows, path: pd.DataFrame(rows).to_csv(path, sep="\t", index=False),
    "pandas.xlsx": lambda rows, path: pd.DataFrame(rows).to_excel(path),
    "pandas.parquet": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
    "pandas.jsonl": lambda rows, p: pd.DataFrame(rows).to_json(p, orient="records", lines=True),
    "datasets.csv": lambda rows, path: dataset(rows).to_csv(path),
    "datasets.jsonl": lambda rows, path: dataset(rows).to_json(path),
    "datasets.parquet": lambda rows, path: dataset(rows).to_parquet(path),
    "datasets": lambda rows, path: dataset(rows).save_to_disk(path),
    "json_feature.parquet": lambda rows, path: as_json(rows).to_parquet(path),
    "json_feature": lambda rows, path: as_json(rows).save_to_disk(path),
    "json_feature.csv": lambda rows, path: as_json(rows).to_csv(path),
    "json_frame.jsonl": lambda rows, path: in_memory(as_json(rows).to_pandas(), path),
    "list.jsonl": in_memory,
    "frame.jsonl": lambda rows, path: in_memory(pd.DataFrame(rows), path),
    "dataset.jsonl": lambda rows, path: in_memory(dataset(rows), path),
    "json_dataset.jsonl": lambda rows, path: in_memory(as_json(rows), path),
    "numpy_dataset.jsonl": lambda rows, path: in_memory(dataset(rows).with_format("numpy"), path),
    "dataset_as_list.jsonl": lambda rows, path: in_memory(list(dataset(rows)), path),
    "dataset_as_frame.jsonl": lambda rows, path: in_memory(dataset(rows).to_pandas(), path),
}


@pytest.fixture
def meaning(tokenizer, tmp_path):
    """All that training or scoring takes from a file."""

    def read(kind, path, **changes):
        data = DataSettings(path=[str(path)], **changes)
        files = find_files(data.path, data).files
        if kind is Documents:
            return list(Documents(files, data).read(""))
        if kind is read_questions:
            return [row._replace(place="") for row in read_questions(files[0], data).questions]
        data = (
            choose_format(data) if kind is ExampleBuilder else choose_format_of(data, kind.shapes)
        )
        set_prompt_format(tokenizer, data := fill(data, separator="\n"))
        builder = kind(files, data, Encoder(template_for(tokenizer)), 2000)
        store = write_examples(builder, tmp_path / "store")
        examples = [store.read(number) for number in range(len(store))]
        if kind is PromptBuilder:
            reward_columns = map(store.columns, range(len(store)))
            return [
                (ids.tolist(), row) for (ids, _), row in zip(examples, reward_columns, strict=True)
            ]
        decode = tokenizer.decode
        return [(decode(ids.tolist()), decode(ids[mask].tolist())) for ids, mask in examples]

    return read


@pytest.mark.parametrize(
    ("shape", "seed"),
    [
        *((shape, 0) for shape in (sum_with_gaps, tool_chat, prompt_with_columns, question)),
        *(pytest.param(shape, seed, marks=pytest.mark.slow) for shape in SHAPES for seed in (1, 2)),
    ],
)
def test_random_rows_mean_the_same_in_every_container(meaning, tmp_path, shape, seed):
    rng = random.Random(seed)
    rows = [shape(rng, n) for n in range(7)]
    as_lines(rows, tmp_path / "plain.jsonl")
    expected = meaning(SHAPES[shape], tmp_path / "plain.jsonl")
    assert len(expected) >= 6
    for name, write in CONTAINERS.items():
        write(rows, tmp_path / name)
        assert meaning(SHAPES[shape], tmp_path / name) == expected, name


@pytest.mark.parametrize("name", ["list.jsonl", "pandas.csv", "frame.jsonl"])
def test_a_null_or_a_float_that_the_user_wrote_is_kept(meaning, tmp_path, name):
    row = tool_chat(random.Random(0), 2)
    row["messages"][1]["tool_calls"][0]["function"]["arguments"] = {"round": None, "bill": 2.0}
    CONTAINERS[name]([row], tmp_path / name)
    assert '{"round": null, "bill": 2.0}' in meaning(ExampleBuilder, tmp_path / name)[0][1]


@pytest.mark.parametrize("answer", ["['b', 'a']", "[1, 2]", "[1 2]", "{'k': 1}", "4.0", "a\r\nb"])
def test_text_that_looks_like_something_else_stays_text(meaning, tmp_path, answer):
    CONTAINERS["pandas.csv"]([{"prompt": answer, "completion": answer}], tmp_path / "a.csv")
    assert meaning(ExampleBuilder, tmp_path / "a.csv")[0][0].startswith(f"{answer}\n{answer}<|")


def test_a_list_that_numpy_abridged_is_refused(meaning, tmp_path):
    dataset([{"prompt": "Q", "nums": list(range(2000))}]).to_csv(tmp_path / "a.csv")
    with pytest.raises(StokerError, match="its items are lost"):
        meaning(PromptBuilder, tmp_path / "a.csv")


@pytest.mark.parametrize("text", ["[a]", "[1] or [2]", "{1: }", "['a'", '["a"]', "[open('f')]"])
def test_only_what_python_prints_is_a_literal(text):
    assert parse_literal(text) is None


GIVEN = {
    "price": Decimal("1.50"),
    "day": datetime.date(2024, 5, 1),
    "at": datetime.datetime(2024, 5, 1, 8, 30),
    "raw": b"\xff\x00",
    "inside": {"days": [datetime.date(2024, 5, 2)]},
}


@pytest.mark.parametrize("name", ["list.jsonl", "frame.jsonl", "dataset.jsonl", "pandas.parquet"])
def test_rewards_get_the_values_that_were_given(meaning, tmp_path, name):
    columns_written = GIVEN | (
        {"words": {"b", "a"}} if name in ("list.jsonl", "frame.jsonl") else {}
    )
    CONTAINERS[name](
        [{"prompt": "Q", "count": 3, **columns_written}, {"prompt": "R"}], tmp_path / name
    )
    row = meaning(PromptBuilder, tmp_path / name)[0][1]["row"]
    assert row == columns_written | {"count": 3}
    assert [type(row[name]) for name in ("price", "count")] == [Decimal, int]


def test_the_model_reads_such_values_as_text(meaning, tmp_path):
    row = GIVEN | {"words": {"b", "a"}, "said": "小猫".encode(), "share": np.float32(0.1)}
    in_memory([row], path := tmp_path / "a.jsonl")
    ((whole, _),) = meaning(Documents, path, text="{price} {day} {at} {words} {said} {share}")
    assert whole == "1.50 2024-05-01 2024-05-01 08:30:00 a\nb 小猫 0.1"


def test_arrow_types_are_their_values(meaning, tmp_path):
    columns = {
        "a": pa.array(["x"]).dictionary_encode(),
        "b": pa.array(["y"], pa.string_view()),
        "c": pa.array([["z"]], pa.large_list(pa.large_string())),
        "d": pa.array([0.1], pa.float32()),
        "e": pa.array([[("k", "v")]], pa.map_(pa.string(), pa.string())),
        "f": pa.array([b"w"], pa.large_binary()),
    }
    with pa.ipc.new_file(tmp_path / "a.arrow", (table := pa.table(columns)).schema) as file:
        file.write(table)
    read = meaning(Documents, tmp_path / "a.arrow", text="{a}{b}{c}{d}{e.k}{f}")
    assert read[0].text == "xyz0.1vw"


@pytest.mark.parametrize("name", ["datasets.parquet", "pandas.jsonl", "list.jsonl"])
def test_a_field_that_one_row_lacks_is_empty(meaning, tmp_path, name):
    CONTAINERS[name]([{"doc": {"id": 1}}, {"doc": {"text": "a"}}], path := tmp_path / name)
    assert [row.text for row in meaning(Documents, path, text="doc.text")] == ["a"]
    with pytest.raises(StokerError, match=r"no 'doc\.txet'"):
        meaning(Documents, path, text="doc.txet")


def test_a_class_label_is_its_number_and_a_category_its_value(meaning, tmp_path):
    rows = [{"prompt": "Q", "label": "good"}, {"prompt": "R", "label": "bad"}]
    in_memory(dataset(rows).class_encode_column("label"), tmp_path / "a.jsonl")
    in_memory(pd.DataFrame(rows).astype("category"), tmp_path / "b.jsonl")
    reward_columns = [meaning(PromptBuilder, tmp_path / f"{name}.jsonl")[0][1] for name in "ab"]
    assert [row["answer"] for row in reward_columns] == [1, "good"]


def test_reader_version_2_holds_and_reads_rows_as_it_did(meaning, tmp_path):
    frame = pd.DataFrame([{"n": 1, "day": GIVEN["day"]}, {}])
    assert next(json_lines(frame, "", 2)) == '{"n": 1.0, "day": {"python_type": "date"}}\n'
    row = {"prompt": [says("user", "Q")], "completion": [says("assistant", "A")]}
    CONTAINERS["pandas.csv"]([row], tmp_path / "a.csv")
    assert meaning(ExampleBuilder, tmp_path / "a.csv", reader_version=2)[0][1].startswith(
        "[{'role'"
    )
