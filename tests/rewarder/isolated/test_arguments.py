"""A function gets what it asks for, in the shapes of TRL, verl, EasyR1 and ms-swift."""

from dataclasses import replace

import pytest

from rollbook_core.errors import ConfigError, DataError
from rollbook_core.types import Episode, Turn
from rollbook_rewarder.reward import Request
from rollbook_rewarder.scorer import task_checker
from tests.rewarder.support import CHAT, entries, scorer_of, task_of, trajectory

SIGNATURES = """
def plain(answer, completion): return completion == answer
def with_columns(completion, *, level, prompt, bonus=0): return (completion, level) == ('a', 3)
def by_keywords(**all): return all['completion'] == all['answer'] and all['level'] == 3
async def awaited(completion, answer): return completion == answer
def verl(solution_str, ground_truth, extra_info=None):
    return {'score': solution_str == ground_truth}
def trl(completions, solution, **_): return [c == s for c, s in zip(completions, solution)]
async def trl_awaited(prompts, completions, **columns):
    assert prompts == ['Why?'] * 2 and columns['level'] == [3, 3]
    columns['log_metric']('step', columns['trainer_state'].global_step)
    return [c == a for c, a in zip(completions, columns['answer'])]
class Grader:
    async def __call__(self, completion): return completion == 'a'
instance = Grader()
"""
VERL = """
def single(data_source, solution_str, ground_truth, extra_info=None, *, pay):
    assert isinstance(data_source, str) and extra_info.get("split", "train") == "train"
    return {"score": pay * (solution_str == ground_truth), "pred": solution_str}

def by_keywords(**given):
    return single(*map(given.get, ["data_source", "solution_str", "ground_truth", "extra_info"]),
                  pay=given["pay"])

async def partly_by_keywords(solution_str, **given):
    return by_keywords(solution_str=solution_str, **given)

def batch(data_sources, solution_strs, ground_truths, extra_infos, **options):
    rows = zip(data_sources, solution_strs, ground_truths, extra_infos, strict=True)
    return [single(*row, pay=options["pay"]) for row in rows]

def prime(model_output, ground_truth, pay):
    return pay * (model_output == ground_truth), True, model_output

def geometry(predict_str, ground_truth, pay):
    return pay * (predict_str == ground_truth)
"""
EASY_R1 = """
REWARD_TYPE = "{kind}"

def sequential(reward_input, tax=0.0):
    right = reward_input["response"] == reward_input["ground_truth"]
    return dict(overall=right - tax * reward_input["response_length"], score=99)

def batch(reward_inputs, tax=0.0):
    assert isinstance(reward_inputs, list)
    return [sequential(each, tax) for each in reward_inputs]

def by_position(given, tax=0.0):
    return {kind}(given, tax)
"""
SWIFT = """
from swift.llm import PtEngine, Template
from swift.plugin import ORM, orms, rm_plugins
from swift.rewards import AsyncORM
from swift.utils import get_logger

logger = get_logger()

class Accuracy(ORM):
    def __call__(self, completions, solution, **kwargs):
        logger.info("step %d", kwargs["trainer_state"].global_step)
        return [float(text == gold) for text, gold in zip(completions, solution)]

class FromMessages(AsyncORM):
    def __init__(self, args=None, pay=1, **kwargs):
        super().__init__(args)
        self.pay = pay

    async def __call__(self, texts, **kwargs):
        assert self.args.pay == self.pay and "pay" not in kwargs
        assert [m["role"] for m in kwargs["messages"][0]] == ["system", "user", "assistant"]
        assert kwargs["is_truncated"] == [False, True]
        return [self.pay * (chat[-1]["content"] == "a") for chat in kwargs["messages"]]

class NeedsTheEngine(ORM):
    def __call__(self, completions, template: Template = None, **kwargs):
        try:
            PtEngine()
        except Exception:
            return [0.0] * len(completions)

class NeedsATokenizer(ORM):
    def __init__(self, tokenizer): ...

orms["external_accuracy"] = Accuracy
rm_plugins["mine"] = NeedsTheEngine
"""


def listed(file, *names, **options):
    return [{"name": file.removesuffix("f") + name, "options": options} for name in names]


def values(scorer, task, **more):
    """Return each function's scores of a right and a wrong completion."""
    assert scorer.check(task)
    found = scorer.score(Request(task, ["a", "b"], **more))
    by_function = zip(*(verdict.scores for verdict in found), strict=True)
    return [[score.error or score.value for score in each] for each in by_function]


def test_a_function_is_given_what_it_asks_for(plugin):
    names = ["plain", "with_columns", "by_keywords", "awaited", "instance"]
    names += ["verl", "trl", "trl_awaited"]
    with scorer_of(*listed(plugin(SIGNATURES), *names), processes=1) as scorer:
        assert values(scorer, task_of("a", level=3)) == [[1, 0]] * len(names)


def test_a_trl_function_gets_messages_for_chat_prompts_and_token_ids(plugin):
    name = plugin("""
        def f(completions, completion_ids, **kwargs):
            return [len(c[0]["content"]) + sum(i) for c, i in zip(completions, completion_ids)]
    """)
    for entry, prompt in [(name, CHAT), ({"name": name, "conversational": True}, "Why?")]:
        with scorer_of(entry) as scorer:
            request = Request(task_of(prompt=prompt), ["a", "bcd"], token_ids=[[10], [20, 30]])
            assert [verdict.reward for verdict in scorer.score(request)] == [11, 53]


def test_a_task_that_lacks_an_argument_is_refused(plugin):
    check = task_checker(entries(plugin("def f(completion, answer, level): ...")))
    with pytest.raises(DataError, match=r"tasks.jsonl:8: .* takes `level`, but the task has only"):
        check(task_of(0))


def test_verls_functions_get_its_ground_truth_whatever_else_a_row_has_or_lacks(plugin):
    names = "single", "by_keywords", "partly_by_keywords", "batch", "geometry", "prime"
    verl = {
        "reward_model": {"ground_truth": "a"},
        "data_source": "x",
        "extra_info": {"split": "train"},
    }
    tasks = [
        task_of("a", CHAT),
        task_of("a", extra_info=None),
        task_of("b", CHAT, ground_truth="b", **verl),
    ]
    with scorer_of(*listed(plugin(VERL), *names, pay=2), processes=1) as scorer:
        for task in tasks:
            assert values(scorer, task) == [[2, 0]] * len(names)


def test_verls_extra_info_counts_an_episodes_turns(plugin):
    name = plugin("def f(solution_str, extra_info): return extra_info['num_turns']")
    turns = [(Turn("a"),), (Turn("a", observation="No."), Turn("b"))]
    episodes = [replace(trajectory(""), ending="answered", episode=Episode(each)) for each in turns]
    with scorer_of(name, processes=1) as scorer:
        assert values(scorer, task_of(), episodes=episodes) == [[2, 4]]


@pytest.mark.parametrize("kind", ["sequential", "batch"])
def test_easy_r1s_functions_get_records_with_a_true_length_or_none(plugin, kind):
    rewards = listed(plugin(EASY_R1.format(kind=kind)), kind, "by_position", tax=0.25)
    with scorer_of(*rewards, processes=1) as scorer:
        assert values(scorer, task_of("a", CHAT), token_ids=[[5], [6, 7]]) == [[0.75, -0.5]] * 2
        assert values(scorer, task_of("a", response_length=4))[0] == [0, -1]
        assert "response_length needs" in values(scorer, task_of("a"))[0][0]


def test_an_ms_swift_plugin_runs_without_the_package(plugin):
    file = plugin(SWIFT)
    rewards = listed(file, "Accuracy", "external_accuracy", "NeedsTheEngine")
    with scorer_of(*rewards, *listed(file, "FromMessages", pay=3), processes=1) as scorer:
        more = {"system_prompt": "Think.", "endings": ["stop", "length"]}
        by_class, by_name, unavailable, from_messages = values(scorer, task_of("a", CHAT), **more)
    assert (by_class, by_name, from_messages) == ([1, 0], [1, 0], [3, 0])
    assert "PtEngine needs the package ms-swift" in unavailable[0]
    with pytest.raises(ConfigError, match=r"'tokenizer'. Give it in the entry's `options`"):
        task_checker(entries(*listed(file, "NeedsATokenizer")))


def test_one_of_trls_own_functions_runs():
    pytest.importorskip("trl")
    with scorer_of("trl.rewards:think_format_reward", processes=1) as scorer:
        found = scorer.score(Request(task_of(prompt=CHAT), ["<think>\nHm.\n</think>\nSo.", "So."]))
    assert [verdict.reward for verdict in found] == [1, 0]
