"""Temporal grounding: Charades annotations, keyed by video or listed by sentence."""

import os

from rollbook_core.data.media import is_missing
from rollbook_core.data.names import VIDEOS
from rollbook_core.data.rows import BadRowError, Fields, brief
from rollbook_core.data.schemas.context import FileContext, TaskDraft
from rollbook_core.data.schemas.row_view import RowView
from rollbook_core.data.schemas.values import number, numbers, structured

_SUFFIXES = (".mp4", ".mkv", ".webm")
_QUESTION = 'When in the video does this happen: "{}"?'
_ANSWER = (
    'Give the time as "start to end", in seconds with two decimals, inside <answer> </answer> '
    "tags, for example <answer>3.20 to 11.75</answer>."
)
_INSTRUCTIONS = {
    "v1": "First reason inside <think> </think> tags, and write each period that you consider "
    f"as <timestep>start to end</timestep>. {_ANSWER}",
    "v2": f"Do not explain. {_ANSWER}",
    "v3": "First go through the video inside <think> </think> tags, with one line for each "
    "period, in this form:\n<timestep>start to end</timestep> what happens in that period\n"
    f"{_ANSWER}",
}


def keyed_drafts(view: RowView, key: str | None, context: FileContext) -> list[TaskDraft]:
    spans, sentences = structured(view.take("timestamps")), structured(view.take("sentences"))
    if not (isinstance(spans, list) and isinstance(sentences, list)):
        raise BadRowError("`timestamps` and `sentences` are not both lists")
    if len(spans) != len(sentences) or not spans:
        detail = f"{len(spans)} and {len(sentences)}"
        raise BadRowError("`timestamps` and `sentences` do not pair up", detail)
    columns = _columns(view, view.take("videos") or _video_named(key, context), context)
    view.fields.pop("id", None)  # it names the video, which several tasks share
    return [
        _draft("Charades (keyed)", key and f"{key}/{n}", span, sentence, dict(columns), context)
        for n, (span, sentence) in enumerate(zip(spans, sentences, strict=True), 1)
    ]


def listed_draft(view: RowView, key: str | None, context: FileContext) -> TaskDraft:
    span, sentence = view.take("timestamp"), view.take("sentence")
    columns = _columns(view, view.take("videos"), context)
    return _draft("Charades (list)", key, span, sentence, columns, context)


def _video_named(key: str | None, context: FileContext) -> str | None:
    if key is None:
        return None
    names = [key + suffix for suffix in _SUFFIXES]
    return next((name for name in names if not is_missing(context.videos.path(name))), names[0])


def _columns(view: RowView, video: object, context: FileContext) -> Fields:
    if (given := view.take("duration")) is None:
        raise BadRowError("the row has no `duration`")
    duration = number(given, "duration")
    if duration <= 0:
        raise BadRowError("`duration` is not positive", brief(duration))
    crop = {name: view.take(name) for name in ("video_start", "video_end")}
    crop = {name: None if time is None else number(time, name) for name, time in crop.items()}
    if crop["video_end"] is not None and crop["video_end"] <= (crop["video_start"] or 0):
        raise BadRowError("`video_end` is not after `video_start`", brief(crop))
    path, columns = context.videos.resolve(video), view.fields
    columns |= crop | {VIDEOS: [path], "duration": duration}
    columns["task_type"] = view.take("task_type") or "tg"
    if context.frame_cache:
        columns["video_cache"] = _cache_of(path, context.frame_cache, context.cached_videos)
    return columns


def _cache_of(video: str, root: str, owners: dict[str, str]) -> str | None:
    video_id = os.path.splitext(os.path.basename(video))[0]
    folder = os.path.abspath(os.path.join(os.path.expanduser(root), video_id))
    if not os.path.isdir(folder):
        return None
    if owners.setdefault(folder, video) != video:
        detail = f"{video} and {owners[folder]}. Rename one, or remove {folder}"
        raise BadRowError("two videos would share their cached frames", detail)
    return folder


def _draft(
    schema: str,
    key: str | None,
    span: object,
    sentence: object,
    columns: Fields,
    context: FileContext,
) -> TaskDraft:
    start, end = numbers(span, 2, "timestamp")
    # Published annotations often run a little past `duration`, so that is allowed.
    if not 0 <= start < end:
        raise BadRowError("`timestamp` is not a start and a later end", brief(span))
    event = sentence.strip().lower().removesuffix(".") if isinstance(sentence, str) else ""
    if not event:
        raise BadRowError("the sentence is empty or not text", brief(sentence))
    prompt = f"{_QUESTION.format(event)} {_INSTRUCTIONS[context.prompt_type]}"
    return TaskDraft(schema, key, prompt, [start, end], columns | {"question": event})
