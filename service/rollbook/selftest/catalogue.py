"""Which checks there are, and what one returns. This imports nothing heavy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from rollbook_core.errors import ConfigError, did_you_mean

Status = Literal["passed", "failed", "not tried"]
_TITLES = {"vllm": "vLLM", "deepspeed": "DeepSpeed", "sqlalchemy": "SQLAlchemy"}


class CheckError(Exception):
    """The check has failed, and the message says how."""


class NotTriedError(Exception):
    """This machine cannot run the check, and the message says why."""


@dataclass(frozen=True)
class Measured:
    error: float | None = None  # against the reference
    limit: float | None = None
    note: str = ""  # mostly a speed


@dataclass(frozen=True)
class Result:
    check: str
    status: Status
    error: float | None = None
    limit: float | None = None
    note: str = ""  # unless it passed, the reason
    seconds: float = 0.0
    log: str = ""  # of a failure


@dataclass(frozen=True)
class Check:
    name: str
    function: str  # MODULE.NAME, in checks/
    arguments: dict[str, object] = field(default_factory=dict)
    packages: tuple[str, ...] = ()  # besides torch, Transformers and PEFT
    needs_gpu: bool = False
    ranks: int = 0  # of its process group; 0 if it has none


def title_of(package: str) -> str:
    return _TITLES.get(package, package)


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise CheckError(otherwise)


def within(error: float, limit: float, what: str, note: str = "") -> Measured:
    """`what` names the numbers that were compared. An error of NaN is within no limit."""
    expect(error <= limit, f"the error of {what} is {error:.2g}, and {limit:.2g} is allowed")
    return Measured(float(error), limit, note)


def _in_both_precisions(
    name: str, function: str, *, needs_gpu: bool = False, ranks: int = 0, **arguments: object
) -> list[Check]:
    packages = ("deepspeed",) if "zero_stage" in arguments else ()
    return [
        Check(name + suffix, function, arguments | {"dtype": dtype}, packages, needs_gpu, ranks)
        for suffix, dtype in ((".fp32", "float32"), (".bf16", "bfloat16"))
    ]


def _of_engine(name: str, function: str, *, needs_gpu: bool = False) -> Check:
    backend = name.partition(".")[0]
    packages = ("vllm",) if backend == "vllm" else ()
    arguments: dict[str, object] = {"backend": backend, "dtype": "bfloat16"}
    return Check(name, f"engines.{function}", arguments, packages, needs_gpu)


_both, _STEP = _in_both_precisions, "learner.two_steps"
DEVICES = Check("devices", "devices.multiply")
# Neighbours with the same ranks share their processes, and vLLM's share their engine if they can.
CHECKS = [
    DEVICES,
    Check("checksums", "devices.checksums"),
    *_both("attention.causal", "attention.causal"),
    *_both("attention.blocks", "attention.blocks"),
    *_both("attention.sliding", "attention.blocks", window=100),
    *_both("attention.deep", "attention.deep"),
    *_both("attention.pictures", "attention.pictures"),
    *_both("attention.flex", "attention.flex", needs_gpu=True),
    *_both("transformers.sampling", "engines.sampling", backend="transformers"),
    *_both("transformers.update", "engines.update", backend="transformers"),
    *_both("transformers.lora", "engines.lora", backend="transformers"),
    *_both("transformers.experts", "engines.experts", backend="transformers"),
    _of_engine("transformers.patches", "patches"),
    _of_engine("transformers.sleep", "sleep", needs_gpu=True),
    *_both("graphs.dense", "engines.graphs", needs_gpu=True),
    Check("graphs.experts", "engines.graphs_of_experts", needs_gpu=True),
    *_both("learner.full", _STEP),
    *_both("learner.lora", _STEP, lora=True),
    *_both("learner.offloading", _STEP, saves_memory=True),
    *_both("learner.routing", _STEP, mixture=True),
    Check("learner.long", "learner.long_rows", needs_gpu=True),
    *_both("layouts.fsdp", _STEP, ranks=2),
    *_both("layouts.tp", _STEP, ranks=2, tp_size=2),
    *_both("layouts.pp", _STEP, ranks=2, pp_size=2),
    *_both("layouts.ep", _STEP, ranks=2, ep_size=2, mixture=True),
    *_both("layouts.cp", _STEP, ranks=2, cp_size=2),
    # DeepSpeed replaces torch's linear function for good, so it comes last in its processes.
    *_both("layouts.zero2", _STEP, ranks=2, zero_stage=2),
    *_both("layouts.zero3", _STEP, ranks=2, zero_stage=3),
    # With one GPU the layouts above run on the CPU. These are as much of NCCL as it can show.
    *_both("one-rank.fsdp", _STEP, needs_gpu=True, ranks=1),
    *_both("one-rank.zero3", _STEP, needs_gpu=True, ranks=1, zero_stage=3),
    # These take the longest to start, so they are the ones left out if time runs short.
    Check("loop", "loop.train", packages=("sqlalchemy", "alembic", "pydantic")),
    _of_engine("vllm.sampling", "sampling"),
    _of_engine("vllm.update", "update"),
    _of_engine("vllm.patches", "patches"),
    _of_engine("vllm.sleep", "sleep", needs_gpu=True),
    _of_engine("vllm.lora", "lora"),
    _of_engine("vllm.experts", "experts", needs_gpu=True),
]


def select(words: Sequence[str]) -> list[Check]:
    """Return the checks that have one of these in their names, between dots. No word means all."""

    def matches(check: Check, word: str) -> bool:
        return f".{word}." in f".{check.name}."

    for word in words:
        if not any(matches(check, word) for check in CHECKS):
            known = {part for check in CHECKS for part in (check.name, *check.name.split("."))}
            raise ConfigError(
                f"There is no check named {word}.{did_you_mean(word, known)} "
                "`rollbook selftest --list` names them."
            )
    chosen = [c for c in CHECKS if not words or any(matches(c, word) for word in words)]
    return chosen if DEVICES in chosen else [DEVICES, *chosen]  # which counts the GPUs
