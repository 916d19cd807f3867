"""The `math` reward: whether a reply's final answer equals the reference as mathematics.

The answer is extracted here, and words, option letters and plain numbers are compared here too.
Only symbolic expressions go to a child process, because sympy may take for ever on one.
"""

import asyncio
import re
from typing import NamedTuple

from rollbook_core.types import Task
from rollbook_rewarder.isolated.pool import HandlerSpec, ProcessPool
from rollbook_rewarder.isolated.rewards import IsolatedReward
from rollbook_rewarder.reward import Failure, Outcome, Request
from rollbook_rewarder.rules.answers import TextReference, exact_match
from rollbook_rewarder.rules.choices import ChoiceReference, single_choice
from rollbook_rewarder.rules.extraction.quantities import (
    Quantity,
    extract_quantities,
    parse_quantities,
)
from rollbook_rewarder.rules.extraction.restatement import asked_expressions, without_restatements
from rollbook_rewarder.rules.extraction.statements import statements, without_fonts
from rollbook_rewarder.rules.extraction.units import leading_unit
from rollbook_rewarder.rules.references import read_schema, read_texts
from rollbook_rewarder.settings import RewardSettings

# As products of variables, "listen" would equal "silent".
_WORDS = re.compile(r"(?=.*[^\W\d_]{4})[^\W\d_]+(?:[ '’][^\W\d_]+)*\.?|(?i:yes|no|odd)\.?")
_CHOICE = re.compile(r"\(?([A-J])\)?")
_NAMED = re.compile(r"\A(?:[a-z] ?\\in\b|\([a-z](?:, ?[a-z])+\) ?=) ?")
_MOST_ALTERNATIVES = 4
_TIMEOUT = 10


class MathReference(NamedTuple):
    accepted: dict[str, list[Quantity]]  # each accepted answer, and what it states
    asked: set[str]  # the expressions in the question
    schema: str | None


class MathReward(IsolatedReward[MathReference]):
    entry_options = ("timeout",)
    rewarder_options = ("processes",)

    def __init__(self, settings: RewardSettings, pool: ProcessPool) -> None:
        handler = HandlerSpec("math_equality", {}, settings.timeout or _TIMEOUT)
        super().__init__(settings, pool, handler)
        self.derived_version = "3"  # raise it with any change that can alter a value

    def read_reference(self, task: Task) -> MathReference:
        accepted = {text: _reference_quantities(text) for text in read_texts(task)}
        wanted = [each for quantities in accepted.values() for each in quantities]
        return MathReference(accepted, asked_expressions(task, wanted), read_schema(task))

    async def score(
        self, request: Request, reference: MathReference, indices: list[int]
    ) -> list[Outcome]:
        completions = (request.completions[index] for index in indices)
        return await asyncio.gather(*(self._score_one(text, reference) for text in completions))

    async def _score_one(self, completion: str, reference: MathReference) -> Outcome:
        accepted, asked, schema = reference
        stated = extract_quantities(completion, schema)
        stated = without_restatements(stated, lambda side: side in asked)
        outcomes: list[Outcome] = []
        for answer, wanted in accepted.items():
            final = next(statements(answer), None)
            text = final.text if final and final.mark != "cue" else answer
            plain = without_fonts(text).strip("$ ")
            if _WORDS.fullmatch(plain):
                outcomes.append(float(exact_match(completion, TextReference([plain], schema))))
            elif choice := _CHOICE.fullmatch(plain):
                outcomes.append(
                    float(single_choice(completion, ChoiceReference(choice[1], schema)))
                )
            else:
                outcomes.append(await self._matches(stated, wanted))
        return _best(outcomes)

    async def _matches(self, stated: list[Quantity], wanted: list[Quantity]) -> Outcome:
        if not stated:
            return 0.0
        if len(stated) == len(wanted) == 1:
            return await self._equal(stated[0], wanted[0])
        if len(wanted) == 1 and wanted[0].number:  # "1/2 or 0.5" is one answer, said twice
            if len(stated) > _MOST_ALTERNATIVES:
                return 0.0
            outcomes = [await self._equal(each, wanted[0]) for each in stated]
            return next((each for each in outcomes if each != 1), 1.0)
        if not all(any(map(each.has_compatible_unit, wanted)) for each in stated):
            return 0.0
        if len({each.unit for each in wanted if each.unit}) > 1 and len(stated) == len(wanted):
            return float(all(map(Quantity.equals, stated, wanted)))  # 3 hours 20 minutes
        return await self._equal(_joined(stated), _joined(wanted))

    async def _equal(self, given: Quantity, wanted: Quantity) -> Outcome:
        if not given.has_compatible_unit(wanted):
            return 0.0
        calls = []
        for text in _interpretations(given, wanted):
            candidate = Quantity(text, given.unit)
            if candidate.number and wanted.number and "=" not in wanted.text:
                if candidate.equals(wanted):
                    return 1.0
                continue
            for scale in given.scales(wanted):
                calls.append((text if scale == 1 else f"({text}) \\cdot {scale}", wanted.text))
        return _best(await self._call_each(calls))


def _reference_quantities(text: str) -> list[Quantity]:
    final = next(statements(text), None)
    is_worked = ("\n" in text and "\\begin" not in text) or re.search(r"[a-z]{2} .*\.\Z", text)
    found = extract_quantities(text) if is_worked or (final and final.mark != "none") else []
    return found or parse_quantities(text) or [Quantity(text)]


def _interpretations(given: Quantity, wanted: Quantity) -> list[str]:
    """Return the expressions that an answer may stand for."""
    text = given.text
    if given.is_exclaimed:
        return [text, f"{text}!"] if len(text) < 4 else [text]
    if not _NAMED.match(wanted.text):
        text = _NAMED.sub("", text)
    if text.count("\\approx") == 1 and "\\approx" not in wanted.text:
        return [side.strip() for side in text.split("\\approx")]
    if wanted.unit and text[-1:].isalpha() and leading_unit(text[-1]) == wanted.unit:
        return [text, text[:-1]]  # the m of 8m is a unit only if the reference says so
    return [text]


def _joined(parts: list[Quantity]) -> Quantity:
    return Quantity(", ".join(each.text for each in parts))


def _best(outcomes: list[Outcome]) -> Outcome:
    """Return 1 if any comparison held. Otherwise one that failed leaves the score unknown."""
    if 1 in outcomes:
        return 1.0
    return next((each for each in outcomes if isinstance(each, Failure)), 0.0)
