"""Rows in the shapes of well-known sets give the whole question and the right reference."""

import csv
import io
import json
import random

import pytest

from rollbook_core.data import DataSettings
from rollbook_core.data.completions import CompletionReader
from rollbook_core.data.posted import posted_task
from rollbook_core.data.rows import BadRowError
from rollbook_core.errors import DataError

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
    "ReClor": asking(answers=TEXTS, label=1),
    "QuAIL": asking(answers=TEXTS, correct_answer_id=1),
    "quiz": asking(answers=TEXTS, correct_answer="B"),
    "A-OKVQA": asking(choices=TEXTS, correct_choice_idx=1, rationales=[SECRET]),
    "NExT-QA": asking(**columns("a0", "a1", "a2"), answer=1),
    **{
        name: asking(**{name: TEXTS}, answer="B")
        for name in ("choice", "alternatives", "mc_options", "Options List", "possibleChoices")
    },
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
    "MuSiQue": (asking(answer="Tin", answer_aliases=["Sn"]), Q, ["Tin", "Sn"]),
    "ROPES": (asking(background=PASSAGE, answers={"text": ["Tin"]}), READ, ["Tin"]),
    "PopQA": (asking(possible_answers='["Tin", "Sn"]'), Q, ["Tin", "Sn"]),
    "MGSM": (asking(answer=None, answer_number=18), Q, 18),
    "DPR": (asking(ctxs=[{"text": PASSAGE, "has_answer": True}], answer="y"), READ, "y"),
    "SkyRL": ({"prompt": Q, "reward_spec": {"ground_truth": "2"}}, Q, "2"),
    "Spider, as published": (asking(query="SELECT 1"), Q, "SELECT 1"),
    "BIRD": (asking(schema="CREATE TABLE t", SQL="SELECT 1"), f"CREATE TABLE t\n\n{Q}", "SELECT 1"),
    "CRUXEval": ({"code": "f = len", "input": "[1]", "output": "1"}, "f = len\n\n[1]", "1"),
    "GSM-Hard": ({"input": Q, "code": "def solution(): ...", "target": 2}, Q, 2),
    "about code": (
        {"question": "What does this code print?", "code": "print(1)", "answer": 1},
        "print(1)\n\nWhat does this code print?",
        1,
    ),
    "templated already": (asking(input=f"<|im_start|>user\n{Q}", answer=2), Q, 2),
    "numbers as input": (asking(input=[3, 1], answer=2), f"{Q}\n\n[3, 1]", 2),
    **{
        name: (asking(**{name: PASSAGE}, answer="y"), READ, "y")
        for name in ("retrieved_context", "input_text", "instructions", "email", "knowledge")
    },
    **{
        name: (asking(**{name: "Tin"}), Q, "Tin")
        for name in ("gold", "expected", "correct", "Expected Output", "true_answer", "final_ans")
    },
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
    "marked": asking(answers=[{"text": text, "is_correct": text == "Tin"} for text in TEXTS]),
    "BIG-bench, on the hub": {
        "inputs": Q,
        "multiple_choice_targets": TEXTS,
        "multiple_choice_scores": [0, 1, 0],
    },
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
        ([asking(answer="Neon", idx={"answer": 0}, label=0)], "`label` marks the answer as wrong"),
        ([asking(completions=["x", "y"], labels=[True, False])], "`labels` grades the steps"),
        ([asking(responses_create_params={"input": []})], "responses_create_params.input"),
        ([asking(context_messages=[{"role": "user", "content": "Hi"}])], "`context_messages`"),
        ([asking(train_on_inputs=True)], "`train_on_inputs`"),
        ([asking(history=[{"role": "assistant", "content": "x", "mask": 1}])], "`mask`"),
    ],
)
def test_what_is_ambiguous_is_refused_by_name(write, read, rows, message):
    with pytest.raises(DataError, match=message):
        read(write(rows))


@pytest.mark.parametrize(
    "extra",
    [
        {"paragraph": 3, "table": True, "scenario": "retail", "document": "doc_17.pdf"},
        {"multiple_choice": False, "choice": "B", "alternatives": ["Tin", "Sn"]},
        {"image": False, "audio": False, "train_on_inputs": False, "correct": True},
        {"email": "a@example.org", "case": "upper", "schema": '{"type": "string"}'},
        {"answers": ["Tin", "Sn"], "label": 1, "answer_id": 7, "result": "passed"},
        {"a1": 2, "a2": 3, "function": "f(x) = x", "origin": "absent.png"},
    ],
)
def test_harmless_columns_change_nothing(write, read, extra):
    (task,) = read(write([asking(answer="Tin", **extra)]))
    assert (task.prompt, task.answer) == (Q, "Tin")
    assert task.columns.keys().isdisjoint(("image_paths", "tools"))


@pytest.mark.parametrize(
    "extra",
    [
        {"system_message": "Be brief."},
        {"systemInstruction": "Be brief."},
        {"system": [{"type": "text", "text": "Be brief."}]},
        {"previous_turns": [{"role": "system", "content": "Be brief."}]},
    ],
)
def test_earlier_turns_are_found_under_other_names(write, read, extra):
    (task,) = read(write([asking(answer="Tin", **extra)]))
    assert task.prompt == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": Q},
    ]


@pytest.mark.parametrize("mark", [{"label": False}, {"ignore": True}, {"compute_loss": False}])
def test_other_marks_keep_a_reply_out_of_the_loss(write, read, mark):
    reply = {"role": "assistant", "content": "Hello."}
    (task,) = read(write([asking(history=[{"role": "user", "content": "Hi."}, reply | mark])]))
    assert task.prompt[1] == reply | {"weight": 0}


def test_a_lone_picture_is_shown_whatever_its_column_is_called(write, read):
    one, other = write(b"1", "a.png"), write(b"2", "b.png")
    rows = [
        asking(scan="a.png"),
        asking(frames=["a.png", "b.png"]),
        asking(image="a.png", after="b.png", image_preview="b.png"),
        asking(mask="a.png", ground_truth="b.png"),
    ]
    shown = [task.columns.get("image_paths") for task in read(write(rows))]
    assert shown == [[one], [one, other], [one], None]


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
