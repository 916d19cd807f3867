"""A row's own options. Those for the chat template are kept, and the others are refused."""

from typing import Any

from rollbook_core.data.media import SUPPORTED_MEDIA
from rollbook_core.data.rows import BadRowError, ColumnError, brief, fold
from rollbook_core.data.schemas.row_view import RowView
from rollbook_core.data.schemas.values import as_float, structured, truth
from rollbook_core.models.settings import check_template_kwargs

KWARGS = "chat_template_kwargs"
ROLES = frozenset(("tools", KWARGS, "template_variables", "context", "sampling", "weights"))
ROLES |= {"masks", "preference", "verdict", "audio", "step_labels", "request"}
_VARIABLES = {"enablethinking": "enable_thinking", "reasoningeffort": "reasoning_effort"}
_MAX_TEMPERATURE = 2  # no API samples above it, so a higher `temperature` is the task's own subject


def tool_schemas(value: object) -> list[dict[str, Any]]:
    """Return a `tools` column in OpenAI's format. The column itself stays as it was written."""
    listed = structured(value) or []
    if isinstance(listed, str) and not listed.strip():
        return []
    schemas = []
    for tool in listed if isinstance(listed, list) else [listed]:
        tool = structured(tool)
        function = structured(tool.get("function", tool)) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            problem = "is not a list of function schemas, each with a `name`"
            raise ColumnError("tools", problem, brief(value))
        function = {"name": function["name"]} | {
            "parameters" if key == "input_schema" else key: item
            for key, item in function.items()
            if (key, item) != ("type", "function")
        }
        if "parameters" in function:
            function["parameters"] = structured(function["parameters"])
        schemas.append({"type": "function", "function": function})
    return schemas


def read_template_options(view: RowView) -> None:
    """Leave `tools` and `chat_template_kwargs` under those names, or raise BadRowError."""
    for name, value in view.filled("tools"):
        try:
            tool_schemas(value)
        except ColumnError as error:
            # `functions` may as well be a maths or coding task's own.
            if fold(name) == "tools":
                raise ColumnError(name, error.problem, brief(value)) from None
        else:
            view.fields["tools"] = view.fields.pop(name)
            break
    _gather_template_kwargs(view)


def _gather_template_kwargs(view: RowView) -> None:
    kwargs: dict[str, Any] = {}
    for name, written in view.filled(KWARGS):
        if not isinstance(given := structured(written), dict):
            raise ColumnError(name, "is not an object", brief(written))
        # Parquet gives every row the keys of all the others, as nulls.
        kwargs = {key: value for key, value in given.items() if value is not None}
    own = {_VARIABLES[fold(name)]: value for name, value in view.filled("template_variables")}
    passages = () if "context" in view.mapped else view.roles.get("context", ())
    if "documents" in passages and _are_documents(view.fields["documents"]):
        own["documents"] = structured(view.fields["documents"])
        view.roles = view.roles | {"context": [n for n in passages if n != "documents"]}
    for variables in (kwargs, own):
        if (switch := variables.get("enable_thinking")) is not None:
            if truth(switch) is None:
                raise ColumnError("enable_thinking", "is neither true nor false", brief(switch))
            variables["enable_thinking"] = truth(switch)
    if clash := next((key for key in own if kwargs.get(key, own[key]) != own[key]), None):
        raise BadRowError(f"`{clash}` and `{KWARGS}.{clash}` differ", "keep one")
    try:
        check_template_kwargs(kwargs)
    except ValueError as error:
        raise BadRowError(f"`{KWARGS}` has a key that cannot be set", str(error)) from None
    for name in view.roles.get(KWARGS, ()):
        if view.fields[name] is not None:
            del view.fields[name]
    if kwargs or own:
        view.fields[KWARGS] = kwargs | own


def _are_documents(value: object) -> bool:
    listed = structured(value)
    return isinstance(listed, list) and bool(listed) and all(isinstance(d, dict) for d in listed)


def refuse_unusable(view: RowView) -> None:
    for name, value in view.filled("sampling"):
        if _sets_sampling(fold(name), value):
            raise ColumnError(name, "would set sampling for one task", "`sampler` sets it for all")
    for name, value in view.filled("weights"):
        # A `weight` of "3 kg" or "heavy" weighs no loss.
        is_subject = fold(name) == "weight" and as_float(value) is None
        if as_float(value) != 1 and not is_subject:
            raise ColumnError(name, "would weigh one task's loss", "all tasks weigh the same")
    for name, value in view.filled("masks"):
        if fold(name) != "trainoninputs" or truth(value):
            detail = "give a message `weight: 0` to leave it out of the loss"
            raise ColumnError(name, "would choose the tokens to train on", detail)
    if "completions" in view.fields and (labels := view.filled("step_labels")):
        name = labels[0][0]
        raise ColumnError(name, "grades the steps in `completions`", "such data is not read")
    for name, _ in view.filled("request"):
        detail = f"set data.columns.prompt to {name}.input"
        raise ColumnError(name, "holds a request with a prompt of its own", detail)
    for name, value in view.filled("preference"):
        if truth(value) is None:
            detail = "pairs are made from the model's own scored replies"
            raise ColumnError(name, "belongs to a preference pair, which is not read", detail)
    for name, value in view.filled("verdict"):
        if truth(value) is False and not (fold(name) == "loss" and as_float(value) is not None):
            raise unwanted_reply(name)
    for name, value in view.filled("audio"):
        if truth(value) is not False:
            raise ColumnError(name, "holds audio", SUPPORTED_MEDIA)


def unwanted_reply(column: str) -> ColumnError:
    return ColumnError(column, "marks the reply as one not to learn", "leave such rows out")


def _sets_sampling(name: str, value: object) -> bool:
    if name == "temperature":
        degrees = as_float(value)
        return degrees is not None and 0 <= degrees <= _MAX_TEMPERATURE
    if name == "stop":  # also the end of a range
        return as_float(value) is None
    return (name, value) != ("toolchoice", "auto")
