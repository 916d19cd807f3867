"""A client of `rollbook serve`. docs/reference/api.md describes it."""

import base64
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar
from urllib.parse import quote

import httpx2
from pydantic import BaseModel

from rollbook.api import records
from rollbook.api.bodies import GONE, EpisodeState, NewTask, OpenedEpisode, Receipt, StoredTask
from rollbook_core.errors import RollbookError, first_line
from rollbook_core.types import Message

if TYPE_CHECKING:
    import openai

Model = TypeVar("Model", bound=BaseModel)
Filter = str | float | bool | None  # a query parameter. None leaves it out
_PAUSES_SECONDS = (0.5, 1, 2, 4, 8)
_GONE, _POLL_SECONDS = 410, 30


class ApiError(RollbookError):
    """The service refused a request. `status` is None if it could not be reached."""

    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(message)
        self.status = status


def data_url(file: str | Path | bytes) -> str:
    """Return an image or a video as a task's `images` and `videos` take it."""
    content = file if isinstance(file, bytes) else Path(file).read_bytes()
    return f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"


class Client:
    """One run of a service. Threads may share it. The token defaults to $ROLLBOOK_API_TOKEN."""

    def __init__(
        self, url: str, run: str, *, token: str | None = None, timeout: float = 120
    ) -> None:
        token = token or os.environ.get("ROLLBOOK_API_TOKEN", "").strip()
        self._api_key = token or "none"  # OpenAI's client insists on one
        self._openai: openai.OpenAI | None = None
        self.url = f"{url.rstrip('/')}/v1/runs/{quote(run, safe='')}"
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._http = httpx2.Client(headers=headers, timeout=timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()
        if self._openai:
            self._openai.close()

    def add_task(
        self, prompt: str | list[Message], answer: object = None, **more: object
    ) -> Receipt:
        """`more` are the other fields of a `NewTask`."""
        task = _keyed({"prompt": prompt, "answer": answer} | more)
        return Receipt(**self._call("POST", "/tasks", json=task))

    def add_tasks(
        self, tasks: Iterable[NewTask | dict[str, Any]], *, batch: int = 2000
    ) -> list[Receipt]:
        """Send tasks `batch` at a time. Each batch is added whole or not at all."""
        stream, receipts = map(_keyed, tasks), []
        while chunk := list(islice(stream, batch)):
            receipts += self._call("POST", "/tasks/bulk", json={"tasks": chunk})["tasks"]
        return [Receipt(**each) for each in receipts]

    def task(self, task_id: int) -> StoredTask:
        return StoredTask(**self._call("GET", f"/tasks/{task_id}"))

    def cancel_task(self, task_id: int) -> StoredTask:
        return StoredTask(**self._call("POST", f"/tasks/{task_id}/cancel"))

    def tasks(self, **filters: Filter) -> Iterator[StoredTask]:
        return self._pages("/tasks", StoredTask, filters)

    def info(self) -> records.RunDetail:
        return records.RunDetail(**self._call("GET", ""))

    def steps(self, **filters: Filter) -> Iterator[records.Step]:
        return self._pages("/steps", records.Step, filters)

    def evals(self) -> Iterator[records.Evaluation]:
        return self._pages("/evals", records.Evaluation, {})

    def versions(self, **filters: Filter) -> Iterator[records.PolicyVersion]:
        return self._pages("/versions", records.PolicyVersion, filters)

    def trajectories(self, **filters: Filter) -> Iterator[records.TrajectorySummary]:
        return self._pages("/trajectories", records.TrajectorySummary, filters)

    def trajectory(self, trajectory_id: int) -> records.TrajectoryDetail:
        return records.TrajectoryDetail(**self._call("GET", f"/trajectories/{trajectory_id}"))

    def scores(self, **filters: Filter) -> Iterator[records.Score]:
        return self._pages("/scores", records.Score, filters)

    def pause(self) -> str:
        return str(self._call("POST", "/pause")["status"])

    def resume(self) -> str:
        return str(self._call("POST", "/resume")["status"])

    def stop(self, reason: str | None = None) -> str:
        return str(self._call("POST", "/stop", json={"reason": reason} if reason else {})["status"])

    def open_episode(self, wait: float = _POLL_SECONDS) -> "Episode | None":
        """Return the next episode, or None if none is offered within `wait` seconds."""
        opened = self._call("POST", "/episodes", json={"wait": wait})
        return Episode(self, OpenedEpisode(**opened)) if opened else None

    def episodes(self) -> Iterator["Episode"]:
        """Yield episodes until the run ends."""
        try:
            while True:
                if episode := self.open_episode():
                    yield episode
        except ApiError as error:
            if error.status != _GONE:
                raise

    def _shared_openai(self) -> "openai.OpenAI":
        """Episodes share its connections."""
        import openai

        if self._openai is None or self._openai.is_closed():
            self._openai = openai.OpenAI(base_url=self.url, api_key=self._api_key)
        return self._openai

    def _pages(self, path: str, kind: type[Model], filters: dict[str, Filter]) -> Iterator[Model]:
        """Yield every item, oldest first unless `order` says otherwise."""
        query: dict[str, Filter] = {"order": "oldest", "limit": 500}
        query |= {name: value for name, value in filters.items() if value is not None}
        while True:
            page = self._call("GET", path, params=query)
            yield from (kind(**item) for item in page["items"])
            if page["next"] is None:
                return
            query["after"] = page["next"]

    def _call(self, method: str, path: str, **content: Any) -> Any:
        """Repeat a request in an outage. At worst an episode is opened unseen, and expires."""
        for pause in _PAUSES_SECONDS:
            try:
                return self._call_once(method, path, **content)
            except ApiError as error:
                if error.status not in (None, 502, 503, 504):
                    raise
            time.sleep(pause)
        return self._call_once(method, path, **content)

    def _call_once(self, method: str, path: str, **content: Any) -> Any:
        try:
            response = self._http.request(method, self.url + path, **content)
        except httpx2.UnsupportedProtocol:
            raise RollbookError("The service's URL must begin with http:// or https://.") from None
        except httpx2.TransportError as error:
            raise ApiError(None, f"Cannot reach the service: {first_line(error)}") from error
        if response.is_success:
            return response.json() if response.content else None
        detail = response.text[:300]
        with suppress(ValueError, LookupError, TypeError):
            detail = response.json()["detail"]
        raise ApiError(response.status_code, f"{response.status_code}: {detail}")


class Episode:
    """An open episode. As a context manager it gives up if its block raises or forgets to end it.

    If the episode was taken away meanwhile, the error that told so ends the block quietly.
    """

    def __init__(self, client: Client, opened: OpenedEpisode) -> None:
        self._client, self._path = client, f"/episodes/{opened.episode_id}"
        self.id, self.group_id, self.split = opened.episode_id, opened.group_id, opened.split
        self.task, self.messages, self.max_turns = opened.task, opened.messages, opened.max_turns
        self.base_url, self.api_key = client.url + self._path, client._api_key
        self._has_ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if _tells_of_its_end(error):
            return True
        if not self._has_ended:
            with suppress(ApiError):  # it expires instead
                self.fail(repr(error)[:2000] if error else "the agent did not end it")
        return False

    def openai(self) -> "openai.OpenAI":
        """Return the stock client, set to this episode."""
        return self._client._shared_openai().with_options(base_url=self.base_url)

    def finish(self, reward: float | None = None) -> EpisodeState:
        return self._end({"reward": reward})

    def fail(self, error: str) -> EpisodeState:
        """Give the episode up. It gets no reward and stays out of its group's baseline."""
        return self._end({"error": error})

    def heartbeat(self) -> EpisodeState:
        return EpisodeState(**self._client._call("POST", f"{self._path}/heartbeat"))

    def _end(self, ending: dict[str, float | str | None]) -> EpisodeState:
        state = EpisodeState(**self._client._call("POST", f"{self._path}/end", json=ending))
        self._has_ended = True
        return state


def _tells_of_its_end(error: BaseException | None) -> bool:
    """Whether a client's error, or one that a framework has wrapped, is the service's 410."""
    if error is None:
        return False
    statuses = getattr(error, "status", None), getattr(error, "status_code", None)
    body = getattr(error, "body", None)  # of a stream's last event, or only its `error`
    fault = body.get("error", body) if isinstance(body, dict) else None
    ended_a_stream = isinstance(fault, dict) and fault.get("code") == GONE
    return _GONE in statuses or ended_a_stream or _tells_of_its_end(error.__cause__)


def _keyed(task: NewTask | dict[str, Any]) -> dict[str, Any]:
    """Give a task an idempotency key if it has none, so that sending it again cannot double it."""
    fields = task.model_dump(exclude_defaults=True) if isinstance(task, NewTask) else task
    return fields | {"idempotency_key": fields.get("idempotency_key") or uuid.uuid4().hex}
