"""The rules mark replies as a careful person would. Replies are written in the styles of the
well-known prompts, and their labels are a model's."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.rewarder.support import rewards, scorer_of, value

seeded = settings(derandomize=True, max_examples=60, deadline=None)


@pytest.fixture(scope="module")
def scorers():
    with (
        scorer_of("math", processes=1) as math,
        scorer_of("last_number") as last_number,
        scorer_of("exact_match") as exact_match,
        scorer_of("single_choice") as single_choice,
    ):
        yield {
            "math": math,
            "last_number": last_number,
            "exact_match": exact_match,
            "single_choice": single_choice,
        }


def mismarked(scorer, table, prompt="Why?"):
    """A row is a reference, the replies that are right, and those that are wrong."""
    return [
        (reference, reply, score)
        for reference, *kinds in table
        for replies, expected in zip(kinds, (1, 0), strict=True)
        for reply, score in zip(replies, rewards(scorer, replies, reference, prompt), strict=True)
        if score != expected
    ]


STYLES = [
    "{}",
    "**{}**",
    "Step 2 settles it.\n\nAnswer: {}",
    "Step 2 settles it.\nANSWER: {}\n",
    "**Answer:** {}",
    "**Final Answer**: **{}**",
    "**Answer: {}**",
    "### Final Answer\n\n{}",
    "**Final Answer**\n\\[\n\\boxed{{{}}}\n\\]",
    "Therefore, the correct answer is:\n\n**{}**",
    "The answer to the question is {}.",
    "The answer is {}. I checked it 3 times, and hope this answer is helpful.",
    "The answer is {} because of rule 7.",
    "Final Answer: The final answer is ${}$. I hope it is correct.",
    "The final answer is: $\\boxed{{{}}}$",
    "So \\( \\boxed{{\\text{{{}}}}} \\). This answer is consistent with step 2.",
    "#### Step 1\nRecall rule 7.\n#### {}",
    "<think>It could be 99.</think>\n<answer> {} </answer>",
    "<answer>The answer is \\boxed{{{}}}.</answer>",
    "It could be \\boxed{{99}}.\n</think>\n\n{}",
    "<think>99</think>Let me see.<think>Answer: 99</think>{}",
    "Answer: {}\n<think>Or is the answer 99?</think>",
    "<reasoning>Answer: 99</reasoning>\n{}",
    "I had \\boxed{{99}}, which is wrong.\nAnswer: {}",
    "The answer is 99. No, I slipped: \\boxed{{{}}}",
    "<answer>99</answer> Wait. <answer>{}</answer>",
    "Put it in \\boxed{{}}. Answer: {}",
    '{{"answer": "{}"}}',
    "所以答案是{}。",
]
NO_ANSWER = [
    "<think>The answer is {0}",
    "<think>Perhaps \\boxed{{{0}}}, but",
    "<think><answer>{0}</answer>",
    "<think>a</think>\n<think>\\boxed{{{0}}}",
    "Take {0}. <think>Hmm",
    "<think>Answer: {0}</think>",
    "Answer: {0}</think>I cannot say.",
    "[THINK]Answer: {0}",
    "\\boxed{{{0}",
    "The answer is not {0}.",
    "Answer: {0} or {1}",
    "Answer: {1} or {0}",
    "The answer is {0} (or maybe {1}).",
    "The answer is {0}. Or {1}.",
    "The answer is either {1} or {0}.",
    "<answer>{1} or {0}</answer>",
    "<answer>{1}</answer> or <answer>{0}</answer>",
    "\\boxed{{{1}, {0}}}",
    "$\\boxed{{{1}}}$ or $\\boxed{{{0}}}$",
    "\\boxed{{{0}}} or {1}",
    "\\boxed{{{0} \\text{{ or }} {1}}}",
    "\\boxed{{{0}}}. That was a slip.\nAnswer: {1}",
]


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("last_number", "18", "19"),
        ("last_number", "-1,250.5", "1,250.5"),
        ("math", "18", "19"),
        ("math", "5\\sqrt{7}", "5"),
        ("math", "(2, -6)", "(-6, 2)"),
        ("math", "x^2 + 2x", "x^2"),
        ("exact_match", "Paris", "Lyon"),
        ("exact_match", "St. Louis", "Louis"),
        ("single_choice", "A", "C"),
        ("single_choice", "I", "J"),
    ],
)
def test_every_rule_finds_the_final_answer_in_every_style(scorers, name, right, wrong):
    styles = [each for each in STYLES if "\\text" not in each or not set(right) & set("\\^")]
    stated = [style.format(right) for style in styles]
    others = [style.format(wrong) for style in styles] + [s.format(right, wrong) for s in NO_ANSWER]
    assert mismarked(scorers[name], [(right, stated, others)]) == []


NUMBERS = [
    (
        "18",
        [
            *("$18.00", "\\$18", "18€", "18 eggs", "18%", "１８", "18!", "9 * 2 = 18", "x = 18"),
            "She makes 9 * 2 = $<<9*2=18>>18 a day.\nA: 18",
            "She earns **$18** in 2 days.",
            "Answer: 18 eggs in 2 days",
            "The answer is 18 (9 × 2).",
            "The answer is 9 * 2 = 18.",
            "Answer: 9 eggs plus 9 eggs is 18.",
            "Answer: She has 9 eggs.\nShe doubles them to 18.",
            "Answer: 16 - 7 = 9 eggs\n9 * 2 = 18 dollars",
            "**Final Answer:** Janet makes $18 every day.",
            "9 apples + 9 apples = 18 apples",
            "It is 18, not 19.",
            "For 2 or more days she needs 18.",
            "On day 3, 18 remain.",
            "It costs $9 each, and so $18 in all.",
            "#### 1. Add\nThe sum is 18.",
            "#### 18\nThat took 2 steps.",
            "Thus, she makes \\(\\boxed{18}\\) dollars in 2 days.",
            "\\[ \\text{Total} = 9 \\times 2 = 18 \\text{ dollars} \\]",
            "So the total is 18. The answer is",
            "It is the 18th.",
            "The total is:\n- 18 eggs",
            "\\boxed{\\mathbf{18}}",
            "\\boxed{018}",
        ],
        [
            *("-18", "−18", "1/18", "18/5", "2^18", "18^2", "18²", "\\sqrt{18}", "√18", "18\\pi"),
            *("18x", "0.18", "1,018", "1 018", "5,18", "10:18", "3-18", "18e3", "18 million"),
            *("18½", "\\frac{5}{18}", "17 or 18", "between 17 and 18", "Answer: 18 to 20"),
            *("Answer: 18 + 1", "Answer: 18, 19", "Answer: more than 18", "18.0001"),
            "It may be 18. Final answer: none",
            "Answer: 18 hours 20 minutes",
            "\\boxed{18!}",
        ],
    ),
    ("0.5", ["1/2", "½", "\\frac12", "$\\dfrac{1}{2}$", "50%", ".5", "1/2 or 0.5"], ["5", "50"]),
    ("1/3", ["0.333333", "0.33333", "2/6", "33.333%"], ["0.33", "0.3", "3", "0.33335"]),
    ("-2.5", ["−2.5", "-2 1/2", "-2½", "-\\frac{5}{2}", "-$2.50", "$-2.5$"], ["2.5", "-2"]),
    ("12.5%", ["12.5", "0.125", "12.5 percent", "\\boxed{12.5}\\%"], ["125%", "0.125%"]),
    ("6.1e-9", ["6.1×10⁻⁹", "\\boxed{6.1\\times10^{-9}}", "6.1 x 10^-9"], ["6.1e-10", "0", "-9"]),
    (
        7.2e21,
        ["7.2E+21", "$7.2 \\cdot 10^{21}$", "72" + "0" * 20],
        ["7.3e21", "72" + "0" * 19 + "1"],
    ),
    ("0.0000003", ["3e-7"], ["0.0000001", "0"]),
    (0.1 + 0.2, ["0.3"], ["0.31"]),
    ("123456.7", ["123,456.70"], ["123456.8", "123457"]),
    (1800000, ["1.8 million", "$1.8 million", "1 800 000", "1{,}800{,}000"], ["1.8", "1800001"]),
    (7, ["Answer: seven", "007"], ["Answer: eight"]),
    (
        "8\\text{ cm}",
        ["8", "8cm", "8 centimetres long", "\\boxed{8\\,\\mathrm{cm}}", "It is 8 in total."],
        ["8 km", "8 m", "8 cm^2", "8 cm²", "8 square centimeters", "$\\boxed{8}$ km", "8 in"],
    ),
    ("8", ["\\boxed{8\\text{ cm}}", "8 \\text{ cm}^2", "8°", "8^\\circ", "8 m/s"], []),
    ("9.8 m/s^2", ["9.8 m s^{-2}", "9.8 meters per second squared"], ["9.8 m/s", "9.8 m"]),
    ("60 mph", ["60 miles per hour"], ["60 km/h"]),
    ("-5 °C", ["-5 degrees Celsius", "-5°", "-5^\\circ\\text{C}"], ["-5 °F", "5 °C", "-5 K"]),
    ("5 mW", ["5 milliwatts"], ["5 MW"]),
    ("$5", ["5 dollars", "5"], ["€5", "5 cents"]),
    ("8 apples", ["8 red apples", "8"], ["8 oranges"]),
    ({"target": ["3", "4"]}, ["3", "4"], ["5"]),
]


@pytest.mark.parametrize("name", ["last_number", "math"])
def test_a_number_is_read_whole_with_its_unit(scorers, name):
    assert mismarked(scorers[name], NUMBERS) == []


EXPRESSIONS = [
    ("2\\sqrt{3}", ["2√3", "sqrt(12)", "3.4641", "$2\\sqrt3 \\approx 3.46$"], ["2", "3.46"]),
    ("\\frac{\\pi}{2}", ["π/2", "pi/2", "The angle is $\\frac{\\pi}{2}$ radians."], ["2", "\\pi"]),
    ("\\frac{1}{3^{70}}", ["3^{-70}"], ["\\frac{1}{3^{69}}", "0"]),
    ("\\frac{1}{2004!}", ["\\frac{2005}{2005!}"], ["\\frac{1}{2006!}"]),
    ("e^{-100}", ["\\frac{1}{e^{100}}"], ["e^{-101}"]),
    ("2^{100}", ["4^{50}", str(2**100)], ["2^{100}+1", str(2**100 + 1)]),
    ("120", ["\\boxed{5!}"], ["5"]),
    ("10^{-9} x", ["\\frac{x}{10^9}"], ["10^{-19} x", "0.000000002x"]),
    ("(3e-7, 1)", ["(0.0000003, 1)"], ["(0.0000001, 1)"]),
    ("(\\frac13, 2)", ["(0.333333, 2)"], ["(0.33, 2)", "(2, \\frac13)"]),
    (
        "(1, 2)",
        ["\\left( 1,2 \\right)", "(x, y) = (1, 2)"],
        ["(2, 1)", "[1, 2]", "\\{1, 2\\}", "2"],
    ),
    ("(1, 2, 3)", ["(1,2,3)"], ["(3, 2, 1)", "(1, 2)"]),
    ("[2, 5)", ["x \\in [2,5)", "2 \\le x < 5", "2 ≤ x < 5"], ["[2, 5]", "(2, 5)"]),
    ("(-\\infty, 0) \\cup (1, \\infty)", ["(-∞, 0) ∪ (1, ∞)"], ["(1, \\infty)"]),
    ("x > 0", ["0 < x"], ["x < 0", "x \\ge 0", "0"]),
    ("\\{1, 2\\}", ["\\{2, 1\\}", "2, 1"], ["\\{1\\}", "\\{1, 2, 3\\}"]),
    (
        "-1, 3",
        ["x = 3 or x = -1", "$\\boxed{3}$ and $\\boxed{-1}$", "The roots are -1 and 3."],
        ["3", "\\boxed{-1}", "-1, 3, 4"],
    ),
    ("1 \\pm \\sqrt{2}", ["1 + \\sqrt2, 1 - \\sqrt2"], ["1 + \\sqrt2"]),
    ("x = 5", ["5", "x=5"], ["y = 5", "6"]),
    ("y = 2x + 1", ["y = 1 + 2x", "The line is y = 2x + 1."], ["y = 2x", "1"]),
    ("y = 0.5x", ["y = \\frac{x}{2}"], ["y = 0.6x"]),
    ("2ab", ["2ba", "\\boxed{2 a b}"], ["2", "2a"]),
    ("3t", ["\\boxed{3t}"], ["3"]),
    ("4\\pi h", ["4h\\pi"], ["4\\pi"]),
    ("a + b", ["b + a", "Answer: a + b"], ["a", "b"]),
    ("n", ["n", "The answer is n.", "So it is $n$."], ["m"]),
    ("3 + 4i", ["4i + 3"], ["3 - 4i", "3"]),
    ("\\sin x + \\cos x", ["\\cos x + \\sin x", "sin(x) + cos(x)"], ["\\cos x"]),
    ("2\\sqrt{3}\\text{ cm}", ["\\sqrt{12}"], ["\\boxed{2\\sqrt{3}\\text{ m}}"]),
    ("8 \\text{ m}", ["8m"], ["8s"]),
    ("30^\\circ, 60^\\circ", ["60°, 30°", "30, 60"], ["30°"]),
    ("3 hours 20 minutes", ["3 h 20 min"], ["20 hours 3 minutes", "20"]),
    ("52_8", ["\\boxed{52_8}"], ["53_8"]),
    ("3:4", ["3:4"], ["4:3", "4"]),
    ("4:30 \\text{ p.m.}", ["\\boxed{4:30 \\text{ p.m.}}"], ["\\boxed{5:30 \\text{ p.m.}}"]),
    (
        "\\begin{pmatrix} 1/2 \\\\ -6 \\end{pmatrix}",
        ["The answer is $\\begin{pmatrix} 0.5 \\\\ -6 \\end{pmatrix}$."],
        ["\\boxed{\\begin{pmatrix} -6 \\\\ 0.5 \\end{pmatrix}}"],
    ),
    ("\\text{listen}", ["\\boxed{Listen}", "Answer: listen"], ["\\boxed{silent}"]),
    ("\\text{(C)}", ["\\boxed{C}", "The answer is (C)."], ["\\boxed{D}"]),
    ("We get $1+1=2$, so it is $\\boxed{\\frac{3}{4}}$ of 8.", ["0.75"], ["8", "2"]),
    ("She has 3 and buys 4, so she has 7.", ["7"], ["3"]),
]


def test_math_compares_whole_expressions(scorers):
    assert mismarked(scorers["math"], EXPRESSIONS) == []


TEXTS = [
    ("12.5%", ["12.5 %", "12.5 percent", "\\boxed{12.5\\%}"], ["125%", "12.5"]),
    ("$1.50", ["$1.5", "1.50"], ["$150", "€1.50"]),
    ("-5 °C", ["−5°C"], ["5 °C", "-5 °F"]),
    ("1/2", ["½", "\\frac{1}{2}"], ["12", "1-2", "1.2"]),
    ("3:45", ["3:45."], ["345", "3.45"]),
    ("x > 0", ["x>0", "$x > 0$"], ["x < 0", "x 0", "x >= 0"]),
    ("[0, 1)", ["[0,1)"], ["(0, 1)", "0, 1"]),
    ("C++", ["c++", "**C++**", "`C++`"], ["C", "C#"]),
    ("O-", ["o−"], ["O", "O+"]),
    ("A*", ["a*"], ["A"]),
    ("5!", ["5!"], ["5"]),
    ("x-y", ["x-y."], ["xy"]),
    ("f'(x)", ["f'(x)"], ["f(x)"]),
    ("10²", ["10^2"], ["102"]),
    ("1990", ["1990.", "1990!"], ["1990s", "199.0"]),
    ("007", ["007"], ["7"]),
    ("Vitamin A", ["vitamin a."], ["Vitamin"]),
    ("The Rhône", ["rhône.", "Rho\u0302ne", "“Rhône”"], ["Rhine"]),
    ("U.S.", ["US", "the U.S."], ["UK"]),
    ("Jean-Paul Sartre", ["Jean Paul Sartre"], ["Sartre"]),
    ("Simon & Garfunkel", ["Simon and Garfunkel"], ["Simon"]),
    ("O'Neill", ["O’Neill", "ONeill"], ["Neill"]),
    ("July 4, 1776", ["July 4 1776"], ["July 41776"]),
    ("1,000 men", ["1000 men"], ["1.000 men"]),
    ("北京", ["北京。"], ["南京"]),
    ("काम", ["काम"], ["कम"]),
    ("Paris", ["The answer is **Paris**, the capital."], ["Answer: Paris, Texas", "Paris Hilton"]),
    ("Right", ["The answer is right.", "Answer: right"], ["The answer is left."]),
    ("The answer is blowing", ["the answer is blowing"], ["The answer is no"]),
    ({"target": ["Lima", "Ciudad de los Reyes"]}, ["<answer> Lima </answer>"], ["Cusco"]),
    ({"target": "Lima"}, ["lima"], ["target"]),
]


def test_exact_match_keeps_the_signs_that_mean_something(scorers):
    assert mismarked(scorers["exact_match"], TEXTS) == []


CHOICES = [
    "Option B is too slow, so the answer is D.",
    "A cart rolls. The answer is **D**",
    "Take g(x) = 3. Hence \\boxed{D}",
    "Let's think step by step. (A) is absurd and (B) is slow. The answer is (D).",
    "The answer is (D) Both A and B.",
    "The answer is D. Option A is correct only in a vacuum.",
    "The answer is D, not B.",
    "The answer is D. A cart would roll.",
    "The answer is B. Wait, the correct option is D.",
    "Answer: I think it's D",
    "Answer: A cart rolls, so D.",
    "Answer: option d",
    "answer: d",
    "Answer: $D$",
    "Answer: [D]",
    "The correct answer is:\n\n**D. A dog**\n\nA. is a cat.\nB. is a rat.",
    "\\boxed{\\textbf{(D)}\\ 12}",
    "\\boxed{D}\nSo the answer is 12 N.",
    "D. Vitamin C",
    "D) A dog\n\nOption B has no legs.",
    "D is correct, while B is about cats.",
    "B is wrong and C is too slow. D fits.",
    "A. no legs\nB. too small\nC. flies\nD. barks\n\nD",
    "Between B and D, I choose D.",
    "I would go with (d).",
    "B looks likely at first. But the evidence points to **D**.",
    "If the answer is B, the cart stops. It does not, which leaves D.",
    "答案：Ｄ",
    "故选D。",
]
NO_CHOICE = [
    *("B or D", "B, D", "B/D", "A B C D", "BD", "Answer: B and D", "Answer: (B), (D)"),
    *("Answer: b or d", "Answer: B) cat or D) dog", "It is not D.", "A cart rolls."),
    *("A. cat\nB. rat\nC. bat\nD. dog", "A\nB\nC\nD", "A) cat B) rat C) bat D) dog"),
    *("I do not know.", "The answer is a dog.", "I think B or D", "B or D is correct."),
]


@pytest.mark.parametrize(("replies", "meant"), [(CHOICES, "D"), (NO_CHOICE, "")])
def test_the_choice_is_the_one_that_a_reply_settles_on(scorers, replies, meant):
    table = [(x, replies, []) if x == meant else (x, [], replies) for x in "ABCDI"]
    assert mismarked(scorers["single_choice"], table) == []


def test_a_choice_may_be_named_by_its_text_in_the_prompt(scorers):
    prompt = [{"role": "user", "content": "Which?\nA. Lyon\nB. Paris\nC. 12 N\nAnswer:"}]
    table = [
        ("B", ["Paris", "The answer is Paris.", "B, as with K"], ["Lyon", "Answer: Paris or Lyon"]),
        ("(C)", ["\\boxed{12\\text{ N}}"], ["12"]),
    ]
    assert mismarked(scorers["single_choice"], table, prompt) == []


@pytest.mark.parametrize(
    ("name", "reference", "right", "wrong"),
    [
        ("precision_match", "cat", "Cat", "dog"),
        ("mqa_answer_reward", "J", "J", "B"),
        ("one_box_iou", [0, 0, 9, 9], "[0, 0, 9, 9]", "[20, 20, 30, 30]"),
        ("iou", [10, 20], "10 to 20", "30 to 40"),
        ("action_reward", {"action_type": "wait"}, '{"action_type": "wait"}', "{}"),
    ],
)
def test_the_other_rules_read_only_the_final_answer(name, reference, right, wrong):
    def score(reply):
        task_type = "mqa" if name == "mqa_answer_reward" else "tg"
        return round(value(name, reply.format(right, wrong), reference, task_type=task_type))

    assert score("<think><answer>{1}</answer></think><answer>{0}</answer>") == 1
    assert score("<answer>{1}</answer> No: <answer>{0}</answer>") == 1
    assert score("<think><answer>{0}</answer>") == 0
    assert score("<answer>{0}</answer></think>Unsure.") == 0
    assert score("<answer>{1} or {0}</answer>") == 0


def test_reasoning_does_not_count_towards_a_format():
    assert value("format_reward", "<think>I will write <answer>…</answer>") == 0
    assert value("one_box_format", "<think>[1,1,2,2]?</think>[0,0,9,9]") == 1
    assert value("one_box_format", "<think>[1,1,2,2]") == 0


def test_part_of_a_clock_time_is_not_seconds():
    assert value("iou", "<answer>1:10 to 20</answer>", [10, 20]) == 0


def test_reasoning_that_the_prompt_opened_is_measured():
    assert value("reward_think_length", "abcd</think>7") == 0.004


@seeded
@given(st.integers(-(10**30), 10**30), st.sampled_from(STYLES), st.sampled_from(["{}", "{:,}"]))
def test_an_integer_equals_itself_and_not_its_neighbour(scorers, number, style, spelling):
    replies = [style.format(spelling.format(each)) for each in (number, number + 1)]
    for name in ("last_number", "math", "exact_match"):
        assert rewards(scorers[name], replies, number) == [1, 0]


@seeded
@given(st.integers(101, 998), st.integers(-60, 60))
def test_equality_does_not_depend_on_the_scale(scorers, digits, power):
    replies = [f"\\boxed{{{each / 100} \\times 10^{{{power}}}}}" for each in (digits, digits + 1)]
    for name in ("last_number", "math"):
        assert rewards(scorers[name], replies, f"{digits}e{power - 2}") == [1, 0]


@seeded
@given(st.lists(st.sampled_from([*STYLES, *NO_ANSWER]), max_size=4), st.sampled_from(STYLES))
def test_reasoning_never_changes_a_score(scorers, thoughts, style):
    for name, right, wrong in [("last_number", "18", "19"), ("single_choice", "B", "C")]:
        thought = " ".join(each.format(right, wrong) for each in thoughts if "</" not in each)
        replies = [f"<think>{thought}</think>{style.format(each)}" for each in (right, wrong)]
        assert rewards(scorers[name], [*replies, f"<think>{thought}"], right) == [1, 0, 0]
