"""GUI actions, given as a JSON object."""

from rollbook_core.data.rows import BadRowError
from rollbook_core.data.schemas import actions
from rollbook_core.data.schemas.actions import POINTING, TEXT_KEYS, Action, folded
from rollbook_core.models.replies import data_in, final_answer, parse_json
from rollbook_core.types import Task
from rollbook_rewarder.rules.text import as_number, malformed


def read_action(task: Task) -> Action:
    action = parse_json(data_in(task.answer)) if isinstance(task.answer, str) else task.answer
    if not isinstance(action, dict):
        raise malformed(task, "an object with an action_type")
    try:
        return actions.read_action(action)
    except BadRowError as error:
        raise ValueError(f"needs an `answer` that is a GUI action, but {error}") from None


def action_matches(completion: str, reference: Action) -> bool:
    action = parse_json(data_in(final_answer(completion, None)))
    if not isinstance(action, dict) or folded(action.get("action_type")) != reference.kind:
        return False
    if reference.kind in POINTING:
        x, y = as_number(action.get("x")), as_number(action.get("y"))
        left, top, right, bottom = reference.box
        return x is not None and y is not None and left <= x <= right and top <= y <= bottom
    return reference.text is None or folded(action.get(TEXT_KEYS[reference.kind])) == reference.text
