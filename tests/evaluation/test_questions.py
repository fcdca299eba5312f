"""Reading multiple-choice files."""

import pytest
from support import write_rows

from stoker.config.settings import DataSettings
from stoker.data.examples.questions import read_questions
from stoker.errors import StokerError

CHOICES = ["red", "green", "blue"]
LETTERED = dict(zip("ABC", CHOICES, strict=True))


@pytest.fixture
def read(tmp_path):
    def read(rows, **data):
        return read_questions(write_rows(tmp_path / "exam.jsonl", rows), DataSettings(**data))

    return read


def answered(*answers, choices=CHOICES):
    return [{"question": "Grass?", "choices": choices, "answer": answer} for answer in answers]


@pytest.mark.parametrize(
    "row",
    [
        {"query": "Grass?", "choices": CHOICES, "gold": 1},
        {"query": "Grass?", "choices": CHOICES, "gold": [1]},
        {"ctx": "Grass?", "endings": CHOICES, "label": "1"},
        {"Question": "Grass?", **LETTERED, "D": "", "Answer": "b"},
        {"题目": "Grass?", **{f"选项{k}": v for k, v in LETTERED.items()}, "答案": "（Ｂ）"},
        {"question": "Grass?", "options": LETTERED, "answer": "green"},
        {"question": "Grass?", "choices": str(CHOICES), "answer": "B"},
        {
            "question": "Grass?",
            "options": ["(A)red ", "(B)green", " B．blue"],
            "answer": None,
            "label": "B",
        },
        {
            "question": "Grass?",
            "choices": {"text": CHOICES, "label": ["1", "2", "3"]},
            "answerKey": "2",
        },
        {
            "question": {
                "stem": "Grass?",
                "choices": [{"label": k, "text": v} for k, v in LETTERED.items()],
            },
            "answerKey": "B",
        },
    ],
)
def test_each_shape(read, row):
    (question,) = read([row]).questions
    assert (question.text, question.choices, question.gold) == ("Grass?", CHOICES, 1)


def test_cmmlu_as_a_spreadsheet_saves_it(tmp_path):
    text = ";Question;A;B;Answer\r\n0;草是什么颜色;红;绿;B\r\n"
    (path := tmp_path / "exam.csv").write_text(text, "gb18030")
    (question,) = read_questions(path, DataSettings(encoding="gb18030")).questions
    assert question[:4] == ("line 2", "草是什么颜色", ["红", "绿"], 1)


def test_hellaswag_is_cleaned_as_in_lm_eval(read):
    row = {"activity_label": "Tea", "ctx": "", "ctx_a": "[header] Brew [title] Boil", "label": "0"}
    row |= {"ctx_b": "then", "endings": ["pour [step] it.", "run."]}
    (question,) = read([row]).questions
    assert (question.text, question.choices) == ("Tea: Brew. Boil Then", ["pour it.", "run."])


def test_names_that_look_like_labels_are_kept(read):
    germs = ["E. coli", "B. subtilis", "C. elegans"]
    assert read(answered("A", choices=germs)).questions[0].choices == germs


@pytest.mark.parametrize(
    ("rows", "golds"),
    [
        (answered(1, 2, 0), [1, 2, 0]),
        (answered("1", "2", "3.0"), [0, 1, 2]),
        (answered(1, 2, 7, choices=[7, 2, 1]), [2, 1, 0]),
        (answered("A", "B", "O", choices=["O", "A", "B"]), [1, 2, 0]),
    ],
)
def test_the_whole_file_decides_the_notation(read, rows, golds):
    assert [question.gold for question in read(rows).questions] == golds


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (answered(1, 2), "numbers from 0 or numbers from 1"),
        (answered(0, 2, choices=[2, 1, 0]), "texts of choices or numbers from 0"),
        (answered(0, 0, 3), "line 3: the answer '3' is not one of the 3 choices"),
        (answered("A", "AB"), "line 2: the answer 'AB'"),
        (answered("A", [0, 1]), "line 2: the question has several right answers"),
        (answered("A", None), "line 2: the question has no answer"),
        (answered("", ""), "no answers, as a test split"),
        (answered(-1, -1), "no answers, as a test split"),
        ([{"question": "Grass?", **LETTERED}], "no answers, as a test split"),
        (answered("botany"), "no value of 'answer'"),
        (answered("A", choices=["red", "", "blue"]), "one of the choices is empty"),
    ],
)
def test_what_cannot_be_scored_is_refused(read, rows, message):
    with pytest.raises(StokerError, match=message):
        read(rows)


def test_skipped_rows_are_counted_and_the_answer_can_be_named(read):
    rows = [row | {"key": key} for row, key in zip(answered(*"AAA"), "CZB", strict=True)]
    file = read(rows, skip_broken=True, target="key")
    assert ([question.gold for question in file.questions], file.skipped) == ([2, 1], ["line 2"])
