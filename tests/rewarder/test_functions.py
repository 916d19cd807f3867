"""Users' functions, and the processes that they run in."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from rollbook_core.errors import ConfigError, DataError
from rollbook_rewarder.reward import Request
from rollbook_rewarder.scorer import task_checker
from tests.rewarder.support import entries, rewards, scorer_of, task_of, until, verdicts

CHAT = [{"role": "user", "content": "Why?"}]
EXAMPLES = Path(__file__).parents[2] / "examples" / "rewards"
STUCK = """
    import os, pathlib, subprocess, sys
    def f(completion, note):
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        pathlib.Path(note + "~").write_text(f"{os.getpid()} {helper.pid}")
        os.rename(note + "~", note)
        return 9**9**9**9
"""


def outcomes(scorer, completions, *arguments, **columns):
    found = verdicts(scorer, completions, *arguments, **columns)
    return [verdict.scores[0].error or verdict.reward for verdict in found]


def have_ended(note):
    def ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(ended(int(pid)) for pid in note.read_text().split())


@pytest.mark.parametrize(
    "source",
    [
        "def f(answer, completion): return completion == answer",
        "def f(completion, *, level, prompt, bonus=0): return (completion, level) == ('a', 3)",
        "def f(**all): return all['completion'] == all['answer'] and all['level'] == 3",
        "async def f(completion, answer): return completion == answer",
        "def f(solution_str, ground_truth, extra_info=None):\n"
        "    return {'score': solution_str == ground_truth}",
        "def f(completions, solution, **_): return [c == s for c, s in zip(completions, solution)]",
        "async def f(prompts, completions, **columns):\n"
        "    assert prompts == ['Why?'] * 2 and columns['level'] == [3, 3]\n"
        "    columns['log_metric']('step', columns['trainer_state'].global_step)\n"
        "    return [c == a for c, a in zip(completions, columns['answer'])]",
        "class F:\n    async def __call__(self, completion): return completion == 'a'\nf = F()",
    ],
)
def test_a_function_is_given_what_it_asks_for(plugin, source):
    with scorer_of(plugin(source)) as scorer:
        assert scorer.check(task_of("a", level=3))
        assert outcomes(scorer, ["a", "b"], "a", level=3) == [1, 0]


def test_a_trl_function_gets_messages_for_chat_prompts_and_token_ids(plugin):
    name = plugin("""
        def f(completions, completion_ids, **kwargs):
            return [len(c[0]["content"]) + sum(i) for c, i in zip(completions, completion_ids)]
    """)
    for entry, prompt in [(name, CHAT), ({"name": name, "conversational": True}, "Why?")]:
        with scorer_of(entry) as scorer:
            request = Request(task_of(prompt=prompt), ["a", "bcd"], token_ids=[[10], [20, 30]])
            assert [verdict.reward for verdict in scorer.score(request)] == [11, 53]


def test_what_is_not_a_number_is_a_failure_and_spares_the_rest(plugin, capfd):
    name = plugin("""
        import os, sys
        print("loaded")
        def f(completion): return eval(completion)
    """)
    expected = {
        "1 / 0": "ZeroDivisionError: division by zero (<string>, line 1)",
        "float('nan')": "returned nan, not a number",
        "'1'": "returned '1', not a number",
        "[1]": "returned [1], not a number",
        "sys.exit(2)": "SystemExit: 2 (<string>, line 1)",
        "os._exit(3)": "its process died (exit code 3)",
        "None": None,
        "print('noise') or 0.5": 0.5,
    }
    with scorer_of(name) as scorer:
        assert outcomes(scorer, list(expected)) == list(expected.values())
    assert capfd.readouterr().out == ""


def test_the_wrong_number_of_scores_fails_the_group(plugin):
    with scorer_of(plugin("def f(completions): return [1]")) as scorer:
        assert outcomes(scorer, ["a", "b"]) == ["returned 1 scores for 2 completions"] * 2


def test_a_column_that_cannot_be_sent_is_a_failure(plugin):
    with scorer_of(plugin("def f(**columns): return 1")) as scorer:
        assert "cannot be sent" in outcomes(scorer, ["a"], stream=(n for n in [1]))[0]


def test_async_calls_run_together_and_a_late_one_fails_alone(plugin):
    name = plugin("""
        import asyncio
        meeting = asyncio.Barrier(3)
        async def f(completion):
            await (asyncio.sleep(600) if completion == "late" else meeting.wait())
            return 1
    """)
    with scorer_of({"name": name, "timeout": 0.5}, processes=1) as scorer:
        found = outcomes(scorer, ["a", "late", "b", "c"])
    assert found == [1, "TimeoutError: no result in 0.5 s", 1, 1]


def test_a_call_that_kills_a_shared_process_fails_alone(plugin):
    name = plugin("import os\nasync def f(completion): return completion == 'a' or os._exit(1)")
    with scorer_of(name, processes=1) as scorer:
        assert outcomes(scorer, ["a", "b", "a"]) == [1, "its process died (exit code 1)", 1]


def test_stuck_processes_are_killed_and_the_other_answers_are_scored(plugin):
    name = plugin("def f(completion): return eval(completion.replace('^', '**')) == 4")
    before = set(psutil.Process().children())
    with scorer_of({"name": name, "timeout": 1}, processes=2) as scorer:
        found = outcomes(scorer, ["9^9^9^9"] * 3 + ["2^2"] * 20)
    assert found == ["no result in 1 s; its process was killed"] * 3 + [1] * 20
    assert set(psutil.Process().children()) <= before


def test_closing_ends_a_stuck_call_and_what_it_started(plugin, tmp_path):
    note = tmp_path / "pids"
    with scorer_of(plugin(STUCK)) as scorer:
        result = scorer.submit(Request(task_of(note=str(note)), ["a"]))
        until(note.exists)
    assert result.cancelled()
    assert until(lambda: have_ended(note))


def test_no_process_outlives_a_killed_parent(plugin, tmp_path):
    note = tmp_path / "pids"
    code = f"""if True:
        from rollbook_rewarder.scorer import Request, RewardSettings, Scorer, Task
        with Scorer([RewardSettings(name={plugin(STUCK)!r})]) as scorer:
            scorer.score(Request(Task("", "", None, {{"note": {str(note)!r}}}), ["a"]))"""
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        try:
            until(note.exists)
        finally:
            parent.kill()
    assert until(lambda: have_ended(note))


def test_math_gives_the_right_score_off_the_main_thread():
    cases = [
        ("so $\\boxed{\\frac{1}{2}}$", 0.5, 1),
        ("$\\sqrt{12}$", "2\\sqrt{3}", 1),
        ("It is 2", "2\\sqrt{3}", 0),
        ("She makes 1000 dollars.", "It is $2 * 500 = $1,000\n#### 1,000", 1),
        ("0.00001", 1e-5, 1),
        ("\\boxed{7}" + " and so on" * 100_000, "Thus $\\boxed{7}$.", 1),
        ("", "7", 0),
        ("7", "}", "math-verify finds no answer in the reference '}'"),
        ("\\boxed{9^{9^{9^9}}}", "7", "no result in 3 s; its process was killed"),
    ]

    def score():
        with scorer_of({"name": "math", "timeout": 3}, processes=1) as scorer:
            return [outcomes(scorer, [completion], answer)[0] for completion, answer, _ in cases]

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(score).result() == [expected for *_, expected in cases]


def test_options_and_secrets_are_passed_and_secrets_never_quoted(plugin):
    name = plugin(
        "def f(completion, scale, key): return scale * len(key) if completion else int(key)"
    )
    with scorer_of(
        {"name": name, "options": {"scale": 2}, "secrets": {"key": "hunter2"}}
    ) as scorer:
        good, bad = outcomes(scorer, ["a", ""], scale=100)
    assert good == 14
    assert "'***' (mine.py, line 1)" in bad


def test_the_version_follows_source_and_options_but_not_the_folder(plugin):
    def version(source, file="mine.py", **entry):
        with scorer_of({"name": plugin(source, file)} | entry) as scorer:
            return verdicts(scorer, ["a"])[0].scores[0].version

    source = "K = 1\ndef f(completion, scale=1): return K\n"
    first = version(source)
    assert version(source.replace("\n", "\r\n"), "elsewhere/mine.py", weight=2) == first
    assert version(source.replace("K = 1", "K = 22")) != first
    assert version(source, options={"scale": 2}) != first
    assert version(source, version="v2") == "v2"


def test_an_edited_file_is_never_scored_under_the_old_version(plugin):
    name = plugin("import os\ndef f(completion): os._exit(1)")
    with scorer_of(name, processes=1) as scorer:
        plugin("def f(completion): return 1")
        assert "have changed" in outcomes(scorer, ["a", "b"])[1]


@pytest.mark.parametrize(
    ("source", "entry", "message"),
    [
        ("def g(completion): ...", {}, "has no function 'f'"),
        ("import absent_library", {}, "No module named 'absent_library'"),
        ("import os; os._exit(4)", {}, r"while loading: its process died \(exit code 4\)"),
        ("def f(text, gold): ...", {}, "must take `completion` or `completions`"),
        ("def f(completion, /): ...", {}, "by position only"),
        ("def f(completion, scale=1): ...", {"options": {"scal": 2}}, "Did you mean scale"),
        ("def f(completion): ...", {"conversational": True}, "conversational has no effect"),
    ],
)
def test_an_unusable_function_is_refused_at_once(plugin, source, entry, message):
    with pytest.raises(ConfigError, match=message):
        task_checker(entries({"name": plugin(source)} | entry))


def test_a_task_that_lacks_an_argument_is_refused(plugin):
    check = task_checker(entries(plugin("def f(completion, answer, level): ...")))
    with pytest.raises(DataError, match=r"tasks.jsonl:8: .* takes `level`, but the task has only"):
        check(task_of(0))


def test_the_examples_work():
    listed = [f"{EXAMPLES / 'functions.py'}:{name}" for name in ("brevity", "agreement", "parses")]
    with scorer_of(*listed) as scorer:
        found = rewards(scorer, ["x = 1", "x = 1", "x ="])
    assert found == pytest.approx([0.995 + 0.5 + 1, 0.995 + 0.5 + 1, 0.997])


def test_math_reads_bare_expressions_and_prose_with_or_without_tags():
    cases = [
        ("2\\sqrt{3}", "2\\sqrt{3}", 1),
        ("2\\sqrt{3}", "2", 0),
        ("1 + x^2", "x^2 + 1", 1),
        ("\\$18.00", "18", 1),
        ("$18", "18", 1),
        ("18.", "18", 1),
        ("**18**", "18", 1),
        ("#### 18", "18", 1),
        ("A: 18", "18", 1),
        ("So 18", "18", 1),
        ("18 eggs", "18", 1),
        ("18€", "18", 1),
        ("18!", "18", 1),
        ("(1, 2)", "(1,2)", 1),
        ("50%", "50", 1),
        ("9 * 2 = 18", "18", 1),
        ("The answer is 18", "18", 1),
        ("\\text{no solution}", "\\text{no solution}", 1),
        ("I cannot say.", "18", 0),
        ("", "18", 0),
    ]
    with scorer_of("math", processes=1) as scorer:
        for text, answer, expected in cases:
            texts = [text, f"<think>\\boxed{{2}}</think><answer>{text}</answer>"]
            assert rewards(scorer, texts, answer) == [expected] * 2, text
            assert rewards(scorer, texts, answer, answer_schema="answer") == [0, expected], text
