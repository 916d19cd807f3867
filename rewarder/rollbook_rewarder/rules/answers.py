"""Short answers: text and numbers."""

import math
import re
import string
from decimal import Decimal

from rollbook_core.records import Task
from rollbook_core.replies import final_answer
from rollbook_rewarder.rules.text import last_match, malformed, read_schema, read_texts

_NUMBER = re.compile(
    r"""
    (?P<minus> (?<![\w)\]%]) [-−] (?:\\?[$€£¥])? )?      # not the minus of 5-3
    (?P<digits>
        (?: \d{1,3} (?:(?:,|\{,\}|\\,|,\\!)\d{3})+ (?!\d) | \d+ ) (?:\.\d+)?
        | (?<![\w.]) \.\d+
    )
    (?P<exponent> [eE][-+]?\d{1,3} (?!\w) )?
    """,
    re.VERBOSE,
)
_SEPARATORS = str.maketrans("", "", ",{}\\!")
# What comes just before the last number of 1/2, 2^8, 12,5, 1 000, 10:30, 3-5 or a LaTeX command.
_JOINED = re.compile(
    r"(?:\d(?: ?/ ?|[:,.'’ \xa0\u202f–-])|[\^_] ?\{?|\}\{|\\(?:[dt]?frac|sqrt) ?\{?)\Z"
)
_JOINT_CHARACTERS = 8
_TIMES_PI = re.compile(r" ?(?:\\pi|π)")
_TRUTH = {"true": "yes", "false": "no"}
_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = frozenset(["a", "an", "the"])


def read_number(task: Task) -> tuple[Decimal, str | None]:
    answer = task.answer
    if type(answer) is int or (type(answer) is float and math.isfinite(answer)):
        return Decimal(str(answer)), read_schema(task)
    if isinstance(answer, str):
        final = answer.rpartition("####")[2].strip()
        if found := last_match(_NUMBER, final):
            # By its last number, 1/2 would equal 3/2, and 12,5 would equal 5.
            before = final[: found.start()][-_JOINT_CHARACTERS:]
            is_joined = _JOINED.search(before) and not (found["minus"] and before.endswith(" "))
            if is_joined or _TIMES_PI.match(final, found.end()):
                raise malformed(task, "a plain number such as 1234.5 (`math` compares expressions)")
            return _value(found), read_schema(task)
    raise malformed(task, "a number, or text that ends with one")


def last_number(completion: str, reference: tuple[Decimal, str | None]) -> bool:
    number, schema = reference
    return _last_number(final_answer(completion, schema) if schema else completion) == number


def read_folded(task: Task) -> list[str]:
    return [text.lower() for text in read_texts(task)]


def precision_match(completion: str, accepted: list[str]) -> bool:
    return completion.strip().lower() in accepted


def read_accepted(task: Task) -> tuple[list[str], str | None]:
    return read_texts(task), read_schema(task)


def exact_match(completion: str, reference: tuple[list[str], str | None]) -> bool:
    accepted, schema = reference
    answer = final_answer(completion, schema)
    words = _words(answer)
    return any(words == _words(text) and _same_value(answer, text) for text in accepted)


def _words(text: str) -> list[str]:
    text = text.lower()
    words = text.translate(_PUNCTUATION).split()
    if len(words) == 1 and words[0] in _TRUTH:
        return [_TRUTH[words[0]]]
    # An answer such as "A" or "+" must not shrink to nothing, which silence would match.
    return [word for word in words if word not in _ARTICLES] or words or text.split()


def _same_value(answer: str, reference: str) -> bool:
    """Without punctuation, -1.5 would equal 15."""
    return not _NUMBER.fullmatch(reference) or _last_number(answer) == _last_number(reference)


def _last_number(text: str) -> Decimal | None:
    found = last_match(_NUMBER, text)
    return _value(found) if found else None


def _value(found: re.Match[str]) -> Decimal:
    sign = "-" if found["minus"] else ""
    return Decimal(sign + found["digits"].translate(_SEPARATORS) + (found["exponent"] or ""))
