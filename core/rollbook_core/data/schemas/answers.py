"""Finding a row's reference."""

import re
from typing import Any

from rollbook_core.data.rows import BadRowError, ColumnError, brief, fold
from rollbook_core.data.schemas.row_view import RowView
from rollbook_core.data.schemas.values import structured, truth

VERL = ".ground_truth (verl)"  # after the column's name
_FINAL_NUMBER = re.compile(r"\s*(-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?)\s*")
_COUNT_OF = re.compile(r"(-?[\d.,/]+) \([^\d()]+\)")  # ASDiv's "9 (apples)"


def _verl_truth(reward_model: object) -> object:
    verl = structured(reward_model)
    return verl.get("ground_truth") if isinstance(verl, dict) else None


def answer_of(view: RowView) -> tuple[str | None, object]:
    """Return where the answer is, and the answer.

    A column of another name stays too, as reward functions written for TRL ask for it by name.
    """
    fields = view.fields
    given = _verl_truth(view.get("reward_model")) if "reward_model" in view.roles else None
    if given is not None and (given != "" or view.name("answer") is None):
        if fields.get("answer") in (given, ""):
            del fields["answer"]
        if fields.get("ground_truth", given) != given:  # verl's functions ask for it by this name
            fields["original_ground_truth"] = fields.pop("ground_truth")
        return f"{view.name('reward_model')}{VERL}", given
    name = view.name("answer")
    if name is None:
        view.take("answer")
        if view.name("prompt") != "q" or (name := view.name("terse_answer")) is None:
            return None, None
    answer = fields.pop(name) if name == "answer" else fields[name]
    if name != "answer" and fold(name).endswith(("answers", "spans")):
        answer = structured(answer)  # a table holds the list as text
    if "label" in view.roles and _is_rejected(view):
        raise ColumnError("label", "marks the answer as wrong", "leave such rows out")
    if isinstance(answer, str):
        aliases = structured(view.get("answer_aliases"))
        if aliases and isinstance(aliases, list):  # MuSiQue
            return f"{name} + answer_aliases", [answer, *(a for a in aliases if a != answer)]
        return _in_text(view, name, answer)
    is_nested = isinstance(answer, dict | list) and "answer" not in view.mapped
    if not is_nested or (accepted := _accepted(name, answer)) is None:
        return name, answer
    fields[name] = answer
    return name, accepted


def _is_rejected(view: RowView) -> bool:
    """MultiRC and WikiQA give each candidate answer a row, and say in `label` if it is right."""
    is_candidate = "document_title" in view.fields or isinstance(view.fields.get("idx"), dict)
    return is_candidate and truth(view.get("label")) is False


def fallback_answer(view: RowView) -> tuple[str | None, object]:
    """Return a `label`, a `gold` or the like, or else an `a` that no plainer column is beside."""
    name = view.name("label")
    if name is None and "answer" not in view.roles:
        # `correct: true` grades something.
        loose = view.filled("loose_answer")
        name = next((n for n, v in loose if fold(n) != "correct" or truth(v) is None), None)
        if name is None and str(view.fields.get("query")).upper().startswith("SELECT "):
            name = "query"  # Spider's, beside the question
    if name is None and view.roles.keys().isdisjoint(("answer", "label")):
        name = view.name("terse_answer")
    value = None if name is None else view.fields[name]
    return _in_text(view, name, value) if name == "a" and isinstance(value, str) else (name, value)


def _in_text(view: RowView, name: str, answer: str) -> tuple[str, str]:
    if "####" in answer and (final := _FINAL_NUMBER.fullmatch(answer.rpartition("####")[2])):
        view.fields.setdefault("solution", answer)
        return f"{name} after #### (GSM8K)", final[1].replace(",", "")
    has_body = "context" in view.roles and "body" in map(fold, view.roles["context"])
    if has_body and (count := _COUNT_OF.fullmatch(answer)):
        view.fields[name] = answer
        return name, count[1]
    return name, answer


def _accepted(name: str, answer: Any) -> list[Any] | None:
    """Return the accepted texts in a reading set's answer, or None if it has another shape."""
    if isinstance(answer, list):  # SQuAD as first published, and VQA
        key = "text" if _all_have(answer, "answer_start") else "answer"
        is_known = _all_have(answer, "answer_start") or _all_have(answer, "answer_confidence")
        texts = [item.get(key) for item in answer] if is_known else None
    elif "answer_start" in answer or (name == "answers" and list(answer) == ["text"]):  # SQuAD
        texts = answer.get("text")
    elif isinstance(answer.get("aliases"), list) and "value" in answer:  # TriviaQA
        texts = [answer["value"], *answer["aliases"]]
    else:  # DROP
        texts = answer.get("spans") if "types" in answer else None
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        return None
    distinct = list(dict.fromkeys(texts))
    if len(distinct) > 1 and isinstance(answer, dict) and "spans" in answer:
        detail = (
            f"{brief(distinct)}. Set data.columns.answer to {name}.spans if any one will do, or "
            "leave such rows out with data.skip_bad_rows"
        )
        raise BadRowError(f"`{name}` has several spans, which may all be needed", detail)
    return distinct


def _all_have(items: list[object], key: str) -> bool:
    return bool(items) and all(isinstance(item, dict) and key in item for item in items)
