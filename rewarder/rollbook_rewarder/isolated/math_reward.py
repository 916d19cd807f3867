"""The `math` reward: finds the answer here, and compares expressions in a child process."""

import asyncio
import re
from typing import Any

from rollbook_core.types import Task
from rollbook_rewarder.isolated.pool import Pool
from rollbook_rewarder.isolated.rewards import IsolatedReward
from rollbook_rewarder.reward import Failure, Outcome, Request
from rollbook_rewarder.rules.answers import exact_match
from rollbook_rewarder.rules.choices import Question, single_choice
from rollbook_rewarder.rules.quantities import Quantity, stated_quantities, whole_quantities
from rollbook_rewarder.rules.statements import statements, without_fonts
from rollbook_rewarder.rules.text import read_schema, read_texts
from rollbook_rewarder.rules.units import leading_unit
from rollbook_rewarder.rules.working import asked_expressions, without_working
from rollbook_rewarder.settings import RewardSettings

# As products of variables, "listen" would equal "silent".
_WORDS = re.compile(r"(?=.*[^\W\d_]{4})[^\W\d_]+(?:[ '’][^\W\d_]+)*\.?|(?i:yes|no|odd)\.?")
_CHOICE = re.compile(r"\(?([A-J])\)?")
_NAMED = re.compile(r"\A(?:[a-z] ?\\in\b|\([a-z](?:, ?[a-z])+\) ?=) ?")
_MOST_ALTERNATIVES = 4

References = dict[str, list[Quantity]]  # each accepted answer, and what it states


class MathReward(IsolatedReward):
    def __init__(self, settings: RewardSettings, pool: Pool) -> None:
        super().__init__(settings, pool, "maths", 10)
        self.derived_version = "3"  # raise it with any change that can alter a value

    def read(self, task: Task) -> tuple[References, set[str], str | None]:
        accepted = {text: _reference_quantities(text) for text in read_texts(task)}
        wanted = [each for quantities in accepted.values() for each in quantities]
        return accepted, asked_expressions(task, wanted), read_schema(task)

    async def score(self, request: Request, reference: Any, places: list[int]) -> list[Outcome]:
        completions = (request.completions[place] for place in places)
        return await asyncio.gather(*(self._one(text, *reference) for text in completions))

    async def _one(
        self, completion: str, accepted: References, asked: set[str], schema: str | None
    ) -> Outcome:
        stated = without_working(stated_quantities(completion, schema), lambda side: side in asked)
        outcomes: list[Outcome] = []
        for reference, wanted in accepted.items():
            final = next(statements(reference), None)
            text = final.text if final and final.mark != "cue" else reference
            plain = without_fonts(text).strip("$ ")
            if _WORDS.fullmatch(plain):
                outcomes.append(float(exact_match(completion, ([plain], schema))))
            elif choice := _CHOICE.fullmatch(plain):
                outcomes.append(float(single_choice(completion, Question(choice[1], schema))))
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
        if not all(any(map(each.fits, wanted)) for each in stated):
            return 0.0
        if len({each.unit for each in wanted if each.unit}) > 1 and len(stated) == len(wanted):
            return float(all(map(Quantity.equals, stated, wanted)))  # 3 hours 20 minutes
        return await self._equal(_joined(stated), _joined(wanted))

    async def _equal(self, given: Quantity, wanted: Quantity) -> Outcome:
        if not given.fits(wanted):
            return 0.0
        calls = []
        for text in _readings(given, wanted):
            mine = Quantity(text, given.unit)
            if mine.number and wanted.number and "=" not in wanted.text:
                if mine.equals(wanted):
                    return 1.0
                continue
            for scale in given.scales(wanted):
                calls.append((text if scale == 1 else f"({text}) \\cdot {scale}", wanted.text))
        return _best(await self._call_each(calls))


def _reference_quantities(text: str) -> list[Quantity]:
    final = next(statements(text), None)
    is_worked = ("\n" in text and "\\begin" not in text) or re.search(r"[a-z]{2} .*\.\Z", text)
    found = stated_quantities(text) if is_worked or (final and final.mark != "none") else []
    return found or whole_quantities(text) or [Quantity(text)]


def _readings(given: Quantity, wanted: Quantity) -> list[str]:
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
