"""The records that flow from sampler to rewarder to learner."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Message = dict[str, Any]
Split = Literal["train", "eval"]
Ending = Literal["stop", "length"]
TurnState = Literal[
    "completed", "toolfailed", "formaterror", "repeaterror", "failed", "cancelled", "dropped"
]
Origin = Literal["policy", "reference", "given"]
Ids = NDArray[np.int32]
Floats = NDArray[np.float32]

NO_SCORE = "no_score"  # the reason given for a trajectory whose reward could not be computed


@dataclass(frozen=True)
class Task:
    """A prompt, and what reward functions need to score replies to it."""

    key: str
    prompt: str | list[Message]
    answer: Any = None
    columns: dict[str, Any] = field(default_factory=dict)
    where: str = field(default="", compare=False)  # file and line, for errors; not stored

    @property
    def reply(self) -> Any:
        """What to imitate: the written reply or the worked solution, else the answer."""
        written = (self.columns.get(name) for name in ("reference_completion", "solution"))
        return next((text for text in written if text and isinstance(text, str)), self.answer)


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


@dataclass(frozen=True, eq=False)
class Span:
    """Consecutive tokens of a row that one policy version sampled.

    `logprobs` are those of the distribution the tokens were really drawn from, after penalties,
    temperature and truncation. `top_ids` and `top_logprobs` have a line per token, best first.
    """

    start: int
    version: int
    logprobs: Floats
    state: TurnState = "completed"
    top_ids: Ids | None = None
    top_logprobs: Floats | None = None

    @property
    def stop(self) -> int:
        return self.start + len(self.logprobs)

    @property
    def trained(self) -> bool:
        return self.state not in ("failed", "cancelled", "dropped")


@dataclass(frozen=True, eq=False)
class Row:
    """A sequence exactly as the model saw it. Tokens outside every span are context."""

    tokens: Ids
    spans: tuple[Span, ...]

    @property
    def sampled_tokens(self) -> int:
        return sum(len(span.logprobs) for span in self.spans)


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

    @property
    def versions(self) -> set[int]:
        spans = (span for row in self.rows for span in row.spans)
        return {span.version for span in spans} if self.origin == "policy" else set()

    @property
    def prompt_tokens(self) -> int:
        return self.rows[0].spans[0].start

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
    error: str | None = None


@dataclass(frozen=True)
class Verdict:
    """A trajectory's scores, and the reward they add up to: None if it could not be computed."""

    reward: float | None
    scores: tuple[Score, ...]


@dataclass(frozen=True)
class Weights:
    """A policy version on local disk, as a Hugging Face model or PEFT adapter folder."""

    kind: Literal["full", "lora"]
    folder: Path


@dataclass(frozen=True)
class Probe:
    """The learner's plain log-probs of `tokens[1:]`, which every sampler must reproduce."""

    tokens: list[int]
    logprobs: list[float]
    tolerance: float


def derive_seed(*parts: object) -> int:
    """Return a 63-bit seed that depends on `parts` alone, on every machine."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
