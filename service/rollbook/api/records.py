"""What the read routes answer with. Fields are named as in the SQL views."""

from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel, Field

Item = TypeVar("Item")


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None = Field(
        description="Send this as `after` to go on. Null on the last page; others may be short."
    )


class RunSummary(BaseModel):
    run: str
    status: str
    reason: str | None
    step: int
    max_steps: int | None
    model: str | None
    created_at: float


class Worker(BaseModel):
    worker_id: int
    role: str
    host: str
    pid: int
    waiting_for: str | None


class Pace(BaseModel):
    step_seconds: float
    tokens_per_second: float = Field(description="Of those that were trained on.")
    seconds_left: float | None = Field(description="Until `max_steps`, if the run is live.")


class RunDetail(RunSummary):
    config: dict[str, Any]
    workers: list[Worker]
    queues: dict[str, int] = Field(description="Open groups by status.")
    restarts: dict[str, int] = Field(description="Replaced workers by role.")
    pruned: list[str] = Field(description="What `rollbook prune` has deleted.")
    pace: Pace | None = Field(description="Over the last steps, without pauses.")
    parent: str | None = Field(description="The run that it is a branch of.")
    parent_step: int | None
    kept_steps: list[int] = Field(description="Those that a branch can start from.")


class BranchCommand(BaseModel):
    command: str = Field(description="Quoted for a POSIX shell. A run made in Python gets a call.")
    needs_config: bool = Field(description="The run did not record its file, so it says CONFIG.")


class Step(BaseModel):
    step: int
    policy_version: int
    reward: float | None
    loss: float | None
    trained_tokens: int
    max_staleness: int
    logprob_gap: float | None
    seconds: float
    skip_reason: str | None
    created_at: float
    metrics: dict[str, float | None] | None = None


class Evaluation(BaseModel):
    eval_id: int
    step: int
    policy_version: int
    source: str
    reward: float | None
    tasks: int
    unscored: int
    settings: str | None = Field(description="How its rollouts were sampled, as JSON.")
    on_curve: bool = Field(description="Whether it has the tasks and settings of the run's own.")


class CurvePoint(BaseModel):
    eval_id: int
    step: int
    reward: float


class HeldOut(BaseModel):
    tasks: int = Field(description="Those that got a score at every point. Each mean is over them.")
    points: list[CurvePoint]


class PolicyVersion(BaseModel):
    policy_version: int
    step: int
    status: str
    logprob_gap: float | None
    epochs: int | None
    created_at: float


class Score(BaseModel):
    trajectory_id: int
    function: str
    version: str
    value: float | None
    error: str | None
    counted: bool
    by_turn: list[float | None] | None = Field(None, description="The parts of `value`, if any.")


class TeacherScore(BaseModel):
    teacher: str
    version: str
    logprob: float | None = Field(description="Of all the sampled tokens.")
    kl: float | None = Field(description="The mean of the sampler's log-prob less the teacher's.")
    error: str | None


class _Facts(BaseModel):
    trajectory_id: int
    task_id: int
    group_id: int
    eval_id: int | None
    split: str
    status: str
    reason: str | None
    origin: str
    ending: str
    epoch: int
    policy_version: int | None
    policy_step: int | None
    trained_count: int
    trained_step: int | None
    prompt_tokens: int
    completion_tokens: int
    turns: int
    reward: float | None
    advantage: float | None


class Match(BaseModel):
    place: str = Field(description="A message's role, `reply`, `turn 2, tool result` or the like.")
    pieces: list[str] = Field(description="The text around it. Every second piece is a match.")


class TrajectorySummary(_Facts):
    prompt: str = Field(description="The start of the text, or of the last user message.")
    completion: str = Field(description="Its start, or the part that `text` matches.")
    prompt_match: Match | None = Field(None, description="Where the prompt has `text`.")
    rollout_match: Match | None = Field(None, description="Where what followed it has `text`.")


class Picture(BaseModel):
    digest: str = Field(
        description="Its name under /pictures: a PNG, with frames one below another."
    )
    size: tuple[int, int] = Field(description="Width and height, as the model saw it.")
    original_size: tuple[int, int]
    times: list[float] = Field(description="Of a clip's frames, in seconds.")


class KeptTokens(BaseModel):
    digest: str = Field(description="Of the picture that this grid of tokens covers.")
    columns: int
    rows: int
    kept: list[int] = Field(description="The cells that stayed, numbered line by line from 0.")


class Pruning(BaseModel):
    source: Literal["boxes", "predictor"]
    grids: list[KeptTokens]


class TaskShown(BaseModel):
    key: Any
    prompt: Any = Field(description="Text, or a list of messages.")
    answer: Any
    columns: dict[str, Any]
    pictures: list[Picture]


class ToolCall(BaseModel):
    tool: str
    arguments: str
    result: str
    failure: str | None
    seconds: float


class Turn(BaseModel):
    turn: int
    state: str
    policy_version: int | None
    completion_tokens: int
    completion: str
    observation: str | None
    rewrite: str | None
    reward: float | None = Field(description="What the environment's step paid.")
    advantage: float | None = Field(description="Its own, under credit by turn.")
    calls: list[ToolCall]


class Rollout(_Facts):
    completion: str
    final_answer: str | None
    episode_error: str | None
    seed: int
    scores: list[Score]
    teacher: TeacherScore | None
    episode: list[Turn]
    pictures: list[Picture] = Field(description="All that the model saw, tools' pictures included.")
    pruning: Pruning | None = Field(description="Its mask, if visual tokens were pruned.")


class Segment(BaseModel):
    """Consecutive tokens of one kind. Only sampled ones have the fields from `logprobs` on."""

    kind: Literal["context", "picture", "sampled"]
    ids: list[int]
    texts: list[str] | None = Field(description="One for each id, if the tokenizer is at hand.")
    picture: int | None = Field(None, description="Its place in `pictures`.")
    logprobs: list[float | None] | None = None
    teacher_logprobs: list[float] | None = None
    version: int | None = None
    turn: int | None = None
    trained: bool | None = None


class TrajectoryDetail(Rollout):
    task: TaskShown
    sampling: dict[str, Any] | None
    rows: list[list[Segment]] = Field(description="Each sequence exactly as the model saw it.")
    note: str | None = Field(description="Why the rows, or their texts, are missing.")


class Group(BaseModel):
    group_id: int
    task_id: int
    eval_id: int | None
    epoch: int
    status: str
    reason: str | None
    trained_step: int | None
    task: TaskShown
    trajectories: list[Rollout]
