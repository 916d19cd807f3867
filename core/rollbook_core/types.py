"""The records that flow from sampler to rewarder to learner.

A `Task` is a prompt with what is needed to score it, and a `Trajectory` is one rollout of it. A
trajectory's `Row` has the very token ids that the model saw, and each `Span` of the row has the
log-probs and the policy version of tokens that were sampled. The rewarder adds a `Verdict`.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from rollbook_core.errors import TRACEBACK

Message = dict[str, Any]
Schemas = Sequence[dict[str, Any]]  # of tools, in OpenAI's layout
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # of a message
HINT_TAG = "<EXPERIENCE>"  # with `remove_experience`, the learner sees nothing from here on
Split = Literal["train", "eval"]
Stop = Literal["stop", "length"]  # why a reply ended
Ending = Literal[
    Stop,
    "answered",
    "done",
    "repetition_error",
    "length_limit_error",
    "turns_limit_error",
    "failed_error",
]
ANSWERED = ("answered", "done")
AT_A_LIMIT = ("repetition_error", "length_limit_error", "turns_limit_error")
ENDING = "ending"  # stands for the functions in `scores` where the ending decides the reward
ENDING_VERSION = "2"
TurnState = Literal[
    "completed", "toolfailed", "formaterror", "repeaterror", "failed", "cancelled", "dropped"
]
Origin = Literal["policy", "reference", "given"]
Ids = NDArray[np.signedinteger]  # 32 bits, or 64 if some are a MediaItem's placeholder id
Floats = NDArray[np.float32]
# The experts that a mixture chose: [tokens, decoder layers, k], ascending. A dense layer has zeros.
Experts = NDArray[np.unsignedinteger]

NO_SCORE = "no_score"  # the reason given for a trajectory whose reward could not be computed
NO_TEACHER_SCORE = "no_teacher_score"  # and for one that its teacher could not score
FINISHED = ("stop", "answered", "done")
CUT_BY_A_LIMIT = ("length", "length_limit_error", "turns_limit_error")


@dataclass(frozen=True)
class Task:
    """A prompt, and what reward functions need to score replies to it."""

    key: str
    prompt: str | list[Message]
    answer: Any = None
    columns: dict[str, Any] = field(default_factory=dict)
    where: str = field(default="", compare=False)  # file and line, for errors; not stored
    source: str = field(default="", compare=False)  # its own file, as the user named it

    @property
    def reply(self) -> Any:  # an answer may be any JSON value
        """What to imitate: the written reply or the worked solution, else the answer."""
        written = (self.columns.get(name) for name in ("reference_completion", "solution"))
        return next((text for text in written if text and isinstance(text, str)), self.answer)

    @property
    def reply_message(self) -> Message:
        """That reply as a message, with its calls and reasoning if it was written with any."""
        written = self.columns.get("reference_message")
        plain = {"role": "assistant", "content": "" if self.reply is None else str(self.reply)}
        return plain | written if isinstance(written, dict) else plain


@dataclass(frozen=True)
class MediaItem:
    """An image or a video clip, already at the size that the model sees."""

    digest: str  # of its blob: a PNG, with a clip's frames one below another
    size: tuple[int, int]  # width, height
    original_size: tuple[int, int]
    token_id: int  # the model's placeholder token for it
    times: tuple[float, ...] = ()  # of a clip's frames, in seconds

    @classmethod
    def of(cls, record: dict[str, Any]) -> Self:
        """Undo `asdict`, and JSON's lists."""
        tuples: dict[str, Any] = {k: tuple(v) for k, v in record.items() if isinstance(v, list)}
        return cls(**record | tuples)

    @cached_property
    def placeholder_id(self) -> int:
        """The negative id that takes the place of its placeholder tokens in memory.

        The model has one placeholder token for all images. With an id of its own for each, nothing
        that shares equal prefixes can take one picture for another, and a placeholder token that
        the model happens to sample stays an ordinary token.
        """
        return -1 - derive_seed(self.digest, self.times)


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. A temperature of 0 is greedy, and a `top_k` of 0 keeps all."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    stop_token_ids: tuple[int, ...] = ()
    top_logprobs: int = 0

    @property
    def penalises(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k > 0 or self.min_p > 0


PLAIN = Sampling(max_new_tokens=0)  # the model's own distribution


FORCED = -1


@dataclass(frozen=True, eq=False)
class TokenMasks:
    """The tokens that a grammar allowed in each place. Many places have the same mask."""

    bits: NDArray[np.uint8]  # [masks, vocabulary / 8], the lowest bit first
    lines: NDArray[np.int32]  # each place's line of `bits`, or FORCED where there was no choice

    def __getitem__(self, places: slice) -> Self:
        return replace(self, lines=self.lines[places])


@dataclass(frozen=True, eq=False)
class Span:
    """Consecutive tokens of a row that one policy version sampled.

    `logprobs` are those of the distribution the tokens were really drawn from, after any grammar,
    penalties, temperature and truncation. `top_ids` and `top_logprobs` are [tokens, k], best first.
    """

    start: int
    version: int
    logprobs: Floats
    state: TurnState = "completed"
    top_ids: Ids | None = None
    top_logprobs: Floats | None = None
    turn: int = 1
    allowed: TokenMasks | None = None

    @property
    def stop(self) -> int:
        return self.start + len(self.logprobs)

    @property
    def was_chosen(self) -> NDArray[np.bool_]:
        """For each token, whether another could have been drawn in spite of any grammar."""
        return self.allowed.lines != FORCED if self.allowed else np.ones(len(self.logprobs), bool)

    @property
    def trained(self) -> bool:
        return self.state not in ("failed", "cancelled", "dropped")

    @property
    def is_mistake(self) -> bool:
        return self.state in ("formaterror", "repeaterror")


@dataclass(frozen=True, eq=False)
class Opening:
    """What stands in for a row's first `length` tokens: its prompt, with or without a hint."""

    length: int
    tokens: Ids


@dataclass(frozen=True)
class Grid:
    """Tokens that cover an image. They are in row-major order, within and among any tiles."""

    digest: str  # of the picture
    columns: int
    rows: int
    tile: int = 0  # tokens along a tile's edge; 0 if there are no tiles

    def __len__(self) -> int:
        return self.columns * self.rows

    def cells(self) -> NDArray[np.int64]:
        """Return the row and the column of each token."""
        down, across = self.tile or self.rows, self.tile or self.columns
        by_tile = np.indices((self.rows, self.columns)).reshape(
            2, -1, down, self.columns // across, across
        )
        return by_tile.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


@dataclass(frozen=True, eq=False)
class Pruning:
    """Which of a prompt's image tokens stayed, in the order of the prompt and of `grids`."""

    kept: NDArray[np.bool_]
    grids: tuple[Grid, ...]
    source: Literal["boxes", "predictor"]

    def described(self) -> dict[str, Any]:
        """For readers outside: each grid with its kept cells, numbered in row-major order."""
        masks, grids = np.split(self.kept, np.cumsum([len(grid) for grid in self.grids])), []
        for grid, mask in zip(self.grids, masks, strict=False):
            kept = sorted((grid.cells()[mask] @ (grid.columns, 1)).tolist())
            shape = {"columns": grid.columns, "rows": grid.rows}
            grids.append({"digest": grid.digest, **shape, "kept": kept})
        return {"source": self.source, "grids": grids}


@dataclass(frozen=True, eq=False)
class Row:
    """A sequence exactly as the model saw it. Tokens outside every span are context.

    `experts` ends at the last token but one, as the last was never run. It may lack a beginning
    that another row holds.
    """

    tokens: Ids
    spans: tuple[Span, ...]
    unhinted: Opening | None = None  # for the learner
    pruning: Pruning | None = None
    experts: Experts | None = None
    hinted: Opening | None = None  # for a teacher

    @property
    def sampled_tokens(self) -> int:
        return sum(len(span.logprobs) for span in self.spans)

    @property
    def sampled_positions(self) -> NDArray[np.int64]:
        return np.array([n for span in self.spans for n in range(span.start, span.stop)], np.int64)

    @property
    def turns(self) -> list[list[Span]]:
        """The spans of each reply. A weight update splits a reply into spans that touch."""
        turns: list[list[Span]] = []
        for span in self.spans:
            if not turns or (turns[-1][-1].stop, turns[-1][-1].turn) != (span.start, span.turn):
                turns.append([])
            turns[-1].append(span)
        return turns

    def after(self, earlier: "Row") -> Self:
        """Join this to the row that it continues, whose tokens keep the experts they first had."""
        experts, added = None, len(self.tokens) - len(earlier.tokens)
        if earlier.experts is not None and self.experts is not None and len(self.experts) >= added:
            experts = np.concatenate([earlier.experts, self.experts[len(self.experts) - added :]])
        return replace(self, spans=earlier.spans + self.spans, experts=experts)

    def as_trained(self) -> Self:
        """Without its hint a row has no experts: those chosen with the hint would give it away."""
        return self._opened_by(self.unhinted)

    def as_taught(self) -> Self:
        return self._opened_by(self.hinted)

    def _opened_by(self, opening: Opening | None) -> Self:
        if opening is None:
            return self
        shift = len(opening.tokens) - opening.length
        return type(self)(
            np.concatenate([opening.tokens, self.tokens[opening.length :]]),
            tuple(replace(span, start=span.start + shift) for span in self.spans),
            pruning=self.pruning,
        )


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON
    result: str  # as the model was shown it
    failure: Literal["formaterror", "toolfailed"] | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class Turn:
    """A reply as text, and what came of it."""

    text: str
    state: TurnState = "completed"
    calls: tuple[ToolCall, ...] = ()
    observation: str | None = None  # what an environment said to it
    rewrite: str | None = None  # how the context was rewritten after it
    reward: float | None = None  # what the environment's step paid for it


@dataclass(frozen=True)
class Episode:
    """The readable side of a multi-turn rollout."""

    turns: tuple[Turn, ...]
    final_answer: str | None = None
    answer_schema: str | None = None  # how an answer had to be marked
    reward: float | None = None  # the environment's
    error: str | None = None
    opening: str | None = None  # what the environment's reset added to the prompt


@dataclass(frozen=True, eq=False)
class Trajectory:
    """One rollout. It has several rows only if its context was rewritten on the way.

    Its spans' versions are the run's own only if its origin is the policy.
    """

    rows: tuple[Row, ...]
    completion: str
    ending: Ending
    sampling: Sampling
    seed: int
    origin: Origin = "policy"
    episode: Episode | None = None
    pictures: tuple[MediaItem, ...] = ()  # those whose placeholder ids its rows may hold

    @property
    def versions(self) -> set[int]:
        spans = (span for row in self.rows for span in row.spans)
        return {span.version for span in spans} if self.origin == "policy" else set()

    @property
    def prompt_tokens(self) -> int:
        first = self.rows[0]  # it has no span if the rollout failed before its first token
        return first.spans[0].start if first.spans else len(first.tokens)

    @property
    def completion_tokens(self) -> int:
        return sum(row.sampled_tokens for row in self.rows)


@dataclass(frozen=True)
class Score:
    """What one reward function said of one trajectory.

    A failure has an error and no value; "not applicable" has neither.
    """

    function: str
    version: str
    value: float | None
    error: str | None = None  # if a user's function raised, `TRACEBACK` and its frames follow
    logged: Mapping[str, object] | None = field(default=None, compare=False)  # by the function
    by_turn: Sequence[float | None] | None = field(default=None, compare=False)  # parts of `value`

    @property
    def message(self) -> str | None:
        """The error without its traceback."""
        return self.error and self.error.partition(TRACEBACK)[0]


@dataclass(frozen=True)
class Verdict:
    """A trajectory's scores, and the reward they add up to: None if it could not be computed."""

    reward: float | None
    scores: tuple[Score, ...]


@dataclass(frozen=True)
class Weights:
    """A policy version on local disk.

    A `full` one is the learner's shards, or a Hugging Face folder. A `lora` one is a PEFT folder.
    A `patch` is what has changed since the version that the engine holds.
    """

    kind: Literal["full", "lora", "patch"]
    folder: Path


@dataclass(frozen=True)
class Probe:
    """The learner's plain log-probs of `tokens[1:]`, which every sampler must reproduce."""

    tokens: list[int]
    logprobs: list[float]
    tolerance: float
    pictures: tuple[MediaItem, ...] = ()


def as_messages(prompt: str | list[Message], system_prompt: str | None) -> list[Message]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system_prompt is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system_prompt}, *messages]


def derive_seed(*parts: object) -> int:
    """Return a 63-bit seed that depends on `parts` alone, on every machine."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
