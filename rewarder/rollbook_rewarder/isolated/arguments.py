"""The arguments of a user's function, under the names that each trainer gives them.

Reward functions written for TRL, verl, EasyR1 or ms-swift run unchanged. The function's parameters
tell which trainer it expects. Everything that trainer would offer is gathered for each completion,
a column of the task wins over a value of the same name, and the function gets what it accepts.
"""

import json
from collections.abc import Mapping

from rollbook_core.data.media import has_media
from rollbook_core.data.schemas.values import structured
from rollbook_core.errors import did_you_mean
from rollbook_core.types import CUT_BY_A_LIMIT, Message, Task
from rollbook_rewarder import context
from rollbook_rewarder.isolated.signature import RewardInput, Shape, Signature
from rollbook_rewarder.reward import Request
from rollbook_rewarder.settings import RewardSettings

Arguments = dict[str, object]

_ANSWER_NAMES = ("answer", "solution", "ground_truth", "reference")
_PROMPT_NAMES = ("question", "problem")  # such a column may have become the prompt
_GROUP_NAMES = ("completions", "prompts", "completion_ids")
_TRL_EXTRAS = ("trainer_state", "log_metric", "log_extra")
_SWIFT_EXTRAS = ("messages", "response_token_ids", "finish_reason", "is_truncated")
_VERL_NAMES = ("solution_str", "data_source", "extra_info")
_VERL_LISTS = {f"{name}s": name for name in (*_VERL_NAMES, "ground_truth")}


class CallingConvention:
    """How one function is called."""

    def __init__(self, signature: Signature, settings: RewardSettings) -> None:
        self._signature = signature
        self._settings = settings
        self._options = [*settings.options, *settings.secrets]
        # What `**kwargs` gets beside the columns depends on the trainer it was written for.
        self._wanted = set(signature.names)
        if signature.takes_kwargs:
            self._wanted |= {*_ANSWER_NAMES, *_PROMPT_NAMES}
            if signature.is_swift:
                self._wanted |= {*_SWIFT_EXTRAS, "images"}
            elif signature.subject in (None, "solution_str"):
                self._wanted |= set(_VERL_NAMES)
            elif signature.subject == "solution_strs":
                self._wanted |= set(_VERL_LISTS)
        # verl's batch manager gives a list under the plural of each name.
        self._verl_lists = {
            plural: name
            for plural, name in _VERL_LISTS.items()
            if plural in self._wanted and signature.shape is Shape.GROUP
        }
        self._wanted |= set(self._verl_lists.values())

    def why_not_callable(self) -> str | None:
        """Say why the function cannot be called at all, if that is so."""
        signature = self._signature
        names, subject = signature.names, signature.subject
        if signature.positional_only:
            name = signature.positional_only[0]
            return f"takes `{name}` by position only; arguments are given by name."
        if subject is None and not signature.takes_kwargs:
            return (
                "must take `completion` or `completions` (or verl's `solution_str` or EasyR1's "
                f"`reward_inputs`), but takes ({', '.join(names)})."
            )
        for option in self._options:
            if option in (subject, "completion", "solution_str", *_GROUP_NAMES, "prompt", "answer"):
                return f"is given `{option}` with each call, so it cannot be an option."
            if not signature.accepts(option) and option not in signature.constructor_options:
                return f"takes no option `{option}`.{did_you_mean(option, names)}"
        if self._settings.conversational is not None and signature.shape is not Shape.GROUP:
            return "does not take `completions`, so conversational has no effect. Remove it."
        return None

    def check(self, task: Task) -> None:
        """Raise ValueError if the task lacks something that the function requires."""
        given = {self._signature.subject, "prompt", "completion_ids", "episode", *self._options}
        given |= {*_PROMPT_NAMES, *_SWIFT_EXTRAS, *_VERL_NAMES}
        if self._signature.shape is Shape.GROUP:
            given |= {*_GROUP_NAMES, *_TRL_EXTRAS}
        if task.answer is not None:
            given |= set(_ANSWER_NAMES)
        if has_media(task):
            given.add("images")
        for name in self._signature.required:
            if self._verl_lists.get(name, name) not in given and name not in task.columns:
                has = ["prompt", *(["answer"] if task.answer is not None else []), *task.columns]
                raise ValueError(f"takes `{name}`, but the task has only {', '.join(has)}")

    def reads_images(self, task: Task) -> bool:
        return "images" in self._wanted and has_media(task)

    def for_one(self, request: Request, index: int) -> Arguments:
        subject = self._signature.subject or "completion"
        row, text = self._row(request, index), request.completions[index]
        if self._signature.shape is Shape.RECORD:
            return self._accepted(row | {subject: _record(request, index)})
        return self._accepted(row | {"completion": text, subject: text})

    def for_group(self, request: Request) -> Arguments:
        signature, indices = self._signature, range(len(request.completions))
        rows = [self._row(request, index) for index in indices]
        names = dict.fromkeys(name for row in rows for name in row)
        lists: Arguments = {name: [row.get(name) for row in rows] for name in names}
        subject = signature.subject or "completions"
        if signature.shape is Shape.RECORDS:
            return self._accepted(lists | {subject: [_record(request, index) for index in indices]})
        prompt, texts = request.task.prompt, list(request.completions)
        completions: list[str | list[Message]] = list(texts)
        conversational = self._settings.conversational
        if conversational is None:  # ms-swift gives text, whatever the prompt is
            conversational = not isinstance(prompt, str) and not signature.is_swift
        if conversational:
            completions = [[{"role": "assistant", "content": text}] for text in texts]
            prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        # A column that is really called `ground_truths` is meant, unless the function is verl's.
        verl = {plural: lists[name] for plural, name in self._verl_lists.items() if name in lists}
        arguments = lists | verl if subject == "solution_strs" else verl | lists
        arguments[subject] = texts
        arguments["prompt"] = arguments["prompts"] = [prompt] * len(texts)
        arguments["completions"] = completions
        arguments["completion_ids"] = request.token_ids
        arguments["trainer_state"] = request.step
        return self._accepted(arguments)

    def _row(self, request: Request, index: int) -> Arguments:
        """Return all that may be asked about one completion, but for the completion itself."""
        task, wanted, columns = request.task, self._wanted, _columns(request, index)
        ids = request.token_ids[index] if request.token_ids else None
        ending = request.endings[index] if request.endings else "stop"
        offered: Arguments = dict.fromkeys(_PROMPT_NAMES, task.prompt) | {
            "response_token_ids": ids,
            "is_truncated": ending in CUT_BY_A_LIMIT,
            "finish_reason": "length" if ending in CUT_BY_A_LIMIT else "stop",
        }
        if task.answer is not None:
            offered |= dict.fromkeys(_ANSWER_NAMES, task.answer)
        if "episode" in wanted:
            offered["episode"] = _episode(request, index)
        if "messages" in wanted:
            offered["messages"] = [
                *context.prompt_messages(request, index),
                *context.reply_messages(request, index),
            ]
        if self.reads_images(task):
            offered["images"] = context.images_for_swift(request)
        if "data_source" not in self._signature.names or "data_source" in self._signature.required:
            offered["data_source"] = "unknown"
        row: Arguments = {"answer": task.answer}
        row |= {name: value for name, value in offered.items() if name in wanted}
        row |= columns
        if "solution_str" in wanted:
            row["solution_str"] = request.completions[index]
        if "extra_info" in wanted and row.get("extra_info") is None:
            row["extra_info"] = {}
        extra_info = row.get("extra_info")
        if self._signature.subject in (None, "solution_str") and isinstance(extra_info, dict):
            row["extra_info"] = extra_info | _verl_turns(request, index)
        if "ground_truth" in wanted and (truth := _verl_ground_truth(columns)) is not None:
            row["ground_truth"] = truth
        return row | {"prompt": task.prompt, "completion_ids": ids}

    def _accepted(self, arguments: Arguments) -> Arguments:
        return {name: value for name, value in arguments.items() if self._signature.accepts(name)}


def _columns(request: Request, index: int) -> Mapping[str, object]:
    return request.columns[index] if request.columns else request.task.columns


def _episode(request: Request, index: int) -> dict[str, object] | None:
    if not request.episodes or (episode := request.episode(index)) is None:
        return None
    messages: list[Message] = []
    for turn in episode.turns:
        messages.append({"role": "assistant", "content": turn.text})
        for call in turn.calls:
            details = {"arguments": json.loads(call.arguments), "failure": call.failure}
            messages.append({"role": "tool", "name": call.name, "content": call.result, **details})
        if turn.observation is not None:
            messages.append({"role": "user", "content": turn.observation})
    return {
        "messages": messages,
        "ending": request.episodes[index].ending,
        "final_answer": episode.final_answer,
        "reward": episode.reward,
    }


def _verl_ground_truth(columns: Mapping[str, object]) -> object:
    verl = structured(columns.get("reward_model"))
    return verl.get("ground_truth") if isinstance(verl, dict) else None


def _verl_turns(request: Request, index: int) -> dict[str, int]:
    """verl counts the prompt, each reply, and each answer of the tools or the environment."""
    if (episode := request.episode(index)) is None:
        return {}
    answered = [turn for turn in episode.turns if turn.calls or turn.observation is not None]
    return {"num_turns": 1 + len(episode.turns) + len(answered)}


def _record(request: Request, index: int) -> RewardInput:
    record = RewardInput(response=request.completions[index], ground_truth=request.task.answer)
    if request.token_ids:
        record["response_length"] = len(request.token_ids[index])
    elif isinstance(length := _columns(request, index).get("response_length"), int):
        record["response_length"] = length
    return record
