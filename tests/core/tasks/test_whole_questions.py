"""Rows in the shapes of well-known sets give the whole question and the right reference."""

import csv
import io
import json
import random

import pytest

from rollbook_core.errors import DataError
from rollbook_core.tasks import DataSettings
from rollbook_core.tasks.completions import CompletionReader
from rollbook_core.tasks.posted import posted_task
from rollbook_core.tasks.rows import BadRowError

Q, PASSAGE, SECRET = "Which is a metal?", "Cans are coated with it.", "It is the second one."
TEXTS = ["Neon", "Tin", "Argon"]
LISTED = f"{Q}\n\nA. Neon\nB. Tin\nC. Argon"
READ = f"{PASSAGE}\n\n{Q}"
LABELLED = [{"label": label, "text": text} for label, text in zip("ABC", TEXTS, strict=True)]


def columns(*names):
    return dict(zip(names, TEXTS, strict=True))


def asking(**more):
    return {"question": Q, **more}


CHOOSING = {
    "MMLU": asking(choices=TEXTS, answer=1),
    "MMLU-Pro": asking(options=TEXTS, answer="B", answer_index=1, cot_content=SECRET),
    "ARC": asking(choices={"text": TEXTS, "label": ["A", "B", "C"]}, answerKey="B"),
    "ARC, numbered": asking(choices={"text": TEXTS, "label": ["1", "2", "3"]}, answerKey="2"),
    "ARC, as published": {"question": {"stem": Q, "choices": LABELLED}, "answerKey": "B"},
    "OpenBookQA": {"question_stem": Q, "choices": LABELLED, "answerKey": "B", "fact1": SECRET},
    "HellaSwag": {"ctx": Q, "ctx_a": Q, "endings": TEXTS, "label": "1"},
    "PIQA": {"goal": Q, **columns("sol1", "sol2", "sol3"), "label": 1},
    "WinoGrande": {"sentence": Q, **columns("option1", "option2", "option3"), "answer": "2"},
    "SWAG": {"startphrase": Q, **columns("ending0", "ending1", "ending2"), "label": 1},
    "MedQA": asking(options=columns(*"ABC"), answer="Tin", answer_idx="B"),
    "MedMCQA": asking(**columns("opa", "opb", "opc"), cop="b", exp=SECRET),
    "AQuA": asking(options=["A)Neon", "B)Tin", "C)Argon"], correct="B", rationale=SECRET),
    "MathQA": {"Problem": Q, "options": "a ) Neon , b ) Tin , c ) Argon", "correct": "b"},
    "ScienceQA": asking(choices=TEXTS, answer=1, lecture=SECRET, solution=SECRET, hint=""),
    "letters": asking(**columns(*"ABC"), D=None, answer="B"),
    "option_a": asking(**columns("Option A", "Option B", "Option C"), answer="option_b"),
    "as text": asking(options=repr(TEXTS), answer="(B)"),
    "listed already": {"prompt": LISTED, "question": Q, "choices": TEXTS, "answer": 1},
    "worked": asking(choices=TEXTS, solution=SECRET, label=1),
}
READING = {
    "SVAMP": ({"Body": PASSAGE, "Question": Q, "Equation": SECRET, "Answer": 5.0}, READ, 5.0),
    "ASDiv": (asking(body=PASSAGE, answer="9 (cans)", formula=SECRET), READ, "9"),
    "BoolQ": (asking(passage=PASSAGE, answer=False), READ, False),
    "SQuAD": (
        asking(context=PASSAGE, answers={"text": ["it", "it"], "answer_start": [21, 21]}),
        READ,
        ["it"],
    ),
    "DROP": (asking(passage=PASSAGE, answers_spans={"spans": ["3"], "types": ["n"]}), READ, ["3"]),
    "RACE": (asking(article=PASSAGE, options=TEXTS, answer="B"), f"{PASSAGE}\n\n{LISTED}", "B"),
    "HotpotQA": (
        asking(context={"title": ["T", "U"], "sentences": [["A.", " B."], ["C."]]}, answer="y"),
        f"T\nA. B.\n\nU\nC.\n\n{Q}",
        "y",
    ),
    "HotpotQA, as published": (
        asking(context=[["T", ["A.", " B."]], ["U", ["C."]]], answer="y"),
        f"T\nA. B.\n\nU\nC.\n\n{Q}",
        "y",
    ),
    "TriviaQA": (
        asking(
            entity_pages={"title": [], "wiki_context": []},
            answer={"value": "Tin", "aliases": ["Sn", "Tin"]},
        ),
        Q,
        ["Tin", "Sn"],
    ),
    "NQ": (asking(answer=["Tin", "Sn"]), Q, ["Tin", "Sn"]),
    "PubMedQA": (
        asking(
            context={"contexts": [PASSAGE], "reasoning_required_pred": ["y", "e", "s"]},
            long_answer=SECRET,
            final_decision="yes",
        ),
        READ,
        "yes",
    ),
    "TruthfulQA": (asking(best_answer="Tin", incorrect_answers=["Neon"]), Q, "Tin"),
    "Dolly": ({"instruction": Q, "context": PASSAGE, "response": "Tin"}, READ, "Tin"),
    "Alpaca, written out": (
        {"instruction": Q, "input": "", "output": "Tin", "text": f"### {Q}\n### Tin"},
        Q,
        "Tin",
    ),
    "Spider": (asking(query="SELECT name FROM metals", answer="Tin"), Q, "Tin"),
    "MathVista": (
        asking(choices=TEXTS, answer="Tin", query=f"Give the letter. {LISTED}"),
        f"Give the letter. {LISTED}",
        "B",
    ),
    "text answer": (asking(choices=TEXTS, answer="Tin"), LISTED, "Tin"),
    "withheld": (asking(choices=TEXTS, label=-1), LISTED, None),
    "in the prompt already": ({"prompt": READ, "context": PASSAGE, "answer": "y"}, READ, "y"),
    "numbered in the prompt": (
        {"prompt": "1. Neon 2. Tin 3. Argon", "choices": TEXTS, "answer": 2},
        "1. Neon 2. Tin 3. Argon",
        2,
    ),
    "instruction": (asking(instruction="Be brief.", answer="y"), f"Be brief.\n\n{Q}", "y"),
    "QNLI": (asking(sentence=PASSAGE, label="yes"), READ, "yes"),
    "two passages": (asking(passage_1="T.", passage_2=PASSAGE, answer=1), f"T.\n\n{READ}", 1),
    "table": (asking(table=[["x", "y"], [1, 2]], answer=2), f"x | y\n1 | 2\n\n{Q}", 2),
    "operands": (asking(a=3, b=1, p=2, q=4, answer=3), Q, 3),
    "terse answer": (asking(a=3, label=9), Q, 9),
    "empty answer": (asking(a=3, answer=None), Q, None),
    "verl": (
        {"prompt": Q, "choices": TEXTS, "target": 7, "reward_model": {"ground_truth": {"n": 1}}},
        Q,
        {"n": 1},
    ),
}
SHUFFLED = {
    "SciQ": asking(distractor1="Neon", distractor2="Argon", correct_answer="Tin", support=SECRET),
    "GPQA": asking(**columns("Incorrect Answer 1", "Correct Answer", "Incorrect Answer 2")),
    "TruthfulQA": asking(mc1_targets={"choices": TEXTS, "labels": [0, 1, 0]}),
    "BIG-bench": {"input": Q, "target_scores": {"Neon": 0, "Tin": 1, "Argon": 0}},
}
EXPECTED = {name: (row, LISTED, "B") for name, row in CHOOSING.items()} | READING


@pytest.mark.parametrize("name", EXPECTED)
def test_a_row_gives_the_whole_question_and_reads_back_alike(write, read, name):
    row, prompt, answer = EXPECTED[name]
    (task,) = read(write([row]))
    assert (task.prompt, task.answer) == (prompt, answer)
    if answer is not None:
        (again,) = read(write([task.columns | {"prompt": prompt, "answer": answer}]))
        assert (again.prompt, again.answer) == (prompt, answer)


@pytest.mark.parametrize("name", SHUFFLED)
def test_choices_that_mark_the_right_one_are_lettered(write, read, name):
    (task,) = read(write([SHUFFLED[name]]))
    assert f"\n{task.answer}. Tin" in task.prompt
    assert sorted(line[3:] for line in task.prompt.split("\n")[2:]) == sorted(TEXTS)


def test_the_right_choice_is_not_always_first(write, read):
    rows = [asking(correct_answer=f"r{n}", distractors=["x", "y"]) for n in range(30)]
    assert {task.answer for task in read(write(rows))} == set("ABC")


@pytest.mark.parametrize("seed", range(12))
def test_a_file_shows_how_its_answers_count(write, read, seed):
    chance, reading = random.Random(seed), ("from_0", "from_1", "text")[seed % 3]
    rows, right = [], []
    for _ in range(40):
        texts, place = [str(n) for n in chance.sample(range(9), 4)], chance.randrange(4)
        answer = {"from_0": place, "from_1": place + 1, "text": texts[place]}[reading]
        rows.append([Q, json.dumps(texts), answer])
        right.append(texts[place] if reading == "text" else "ABCD"[place])
    table = io.StringIO()
    csv.writer(table).writerows([["question", "choices", "answer"], *rows])
    assert [task.answer for task in read(write(table.getvalue(), "a.csv"))] == right


def test_a_held_out_file_counts_as_the_training_file_does(write, read):
    train = write([asking(choices=TEXTS, answer=3)], "train.jsonl")
    held_out = write([asking(choices=TEXTS, answer=2)], "test.jsonl")
    assert read(train, "eval", eval=held_out)[0].answer == "B"
    assert [task.answer for task in read(f"{held_out}:{train}")] == ["B", "C"]
    assert read(held_out, choice_answers="from_1")[0].answer == "B"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([asking(**columns("opa", "opb", "opc"), cop=1)], "`cop` is 1.*data.choice_answers"),
        ([asking(choices=["2", "1", "0"], answer="2")], "more than one choice"),
        ([asking(choices=TEXTS, answer=n) for n in (0, 3)], "line 2.*not one of the choices"),
        ([asking(choices=TEXTS, answer="D")], "not one of the choices"),
        ([asking(choices="['Neon' 'Tin']", answer=0)], "`choices` is not a list of choices"),
        ([asking(context={"user": 3}, answer=1)], r"`context` is not text.*metadata to \[context"),
        ([{"prompt": "Write.", "story": "Once."}], "`story` could be a passage"),
        ([asking(answers_spans={"spans": ["x", "y"], "types": []})], "several spans"),
    ],
)
def test_what_is_ambiguous_is_refused_by_name(write, read, rows, message):
    with pytest.raises(DataError, match=message):
        read(write(rows))


def test_columns_are_put_into_the_prompt_or_kept_out(write, read):
    file = write([asking(facts="F.", context=PASSAGE, choices=TEXTS, answer=1)])

    def seen(**columns):
        (task,) = read(file, columns=columns)
        return task.prompt, task.answer

    assert seen(context=None, choices=None) == seen(metadata=["context", "choices"]) == (Q, 1)
    assert seen(context="facts") == seen(prompt=["facts", "question"]) == (f"F.\n\n{LISTED}", "B")
    with pytest.raises(ValueError, match="answer takes one column"):
        seen(answer=["facts", "answer"])


def test_a_scored_row_is_read_as_its_task_is(write):
    verl = {"prompt": Q, "answer": "no", "reward_model": {"ground_truth": "7"}}
    rows = [asking(choices=TEXTS, answer=n, final_answer="A", temperature=1) for n in (2, 3)]
    rows = [row | {"completion": "x"} for row in (*rows, verl)]
    reader = CompletionReader.of_file(DataSettings(train=write(rows)))
    assert [reader.read("here", row)[0].answer for row in rows] == ["B", "C", "7"]


def test_a_posted_task_obeys_the_same_rules():
    given = {"Context": PASSAGE, "choices": TEXTS, "Question": "kept", "enable_thinking": False}
    task = posted_task("", Q, 1, given)
    assert (task.prompt, task.answer) == (f"{PASSAGE}\n\n{LISTED}", "B")
    added = {"chat_template_kwargs": {"enable_thinking": False}, "original_answer": 1}
    assert task.columns == given | added
    for column, value in [("max_tokens", 9), ("image", "/a.png"), ("file_name", "a.png")]:
        with pytest.raises(BadRowError, match=f"`{column}`.*rename it"):
            posted_task("", Q, 1, {column: value})


def test_a_mixtures_template_does_not_run_into_the_last_choice(write, read):
    write([asking(choices=TEXTS, answer=1), asking(choices=TEXTS, answer="Tin")])
    entry = {"json_path": "tasks.jsonl", "mapper": "auto", "prompt": "{} Be brief."}
    tasks = read(write(json.dumps({"datasets": [entry]}), "mix.yaml"))
    assert {task.prompt for task in tasks} == {f"{LISTED}\n\nBe brief."}
    assert [task.answer for task in tasks] == ["B", "Tin"]
