"""Fitting a plan to the cluster that will run it."""

import math
from dataclasses import replace
from pathlib import Path

from rollbook.config import Config
from rollbook.config.extension import EXTENSIONS
from rollbook.launch.gpu_memory import Sharing
from rollbook.launch.launcher import Cluster
from rollbook.launch.plan import Plan
from rollbook_core.errors import ConfigError
from rollbook_core.models.vision.families import FAMILIES
from rollbook_sampler.engines import Backend
from rollbook_sampler.engines.registry import EngineSettings
from rollbook_sampler.engines.vllm import VllmBackend, VllmOptions
from rollbook_sampler.teacher.settings import is_url
from rollbook_storage.runs.workers import Role

# More than half of a GPU, so that Ray never puts two ranks on one.
_SHARE_OF_A_RANK = 0.51
_SHARE_OF_A_TEACHER = 0.01  # it only places the process, and limits no memory


def fit_to_cluster(plan: Plan, cluster: Cluster, family: str | None = None) -> Plan:
    """Fill in the choices left to the hardware, and refuse what this cluster cannot run.

    `family` names the kind of vision model, if it is one.
    """
    config = plan.config
    is_embedded = (config.store.database_url or "sqlite").startswith("sqlite")
    is_embedded = is_embedded or not config.store.blob_url
    if cluster.nodes > 1 and is_embedded:
        raise ConfigError(
            f"This Ray cluster has {cluster.nodes} nodes, which cannot share an embedded store. "
            "Set store.database_url to Postgres, and store.blob_url to a bucket or shared folder."
        )
    if cluster.ships_files and is_embedded and config.run.folder.is_relative_to(Path.cwd()):
        raise ConfigError(
            "This job runs in a copy of its working directory, which Ray deletes with the embedded "
            "store in it. Set run.dir to an absolute path, or use Postgres and a bucket."
        )
    if plan.trains and config.learner.activation_offloading and not cluster.gpus:
        raise ConfigError("learner.activation_offloading has no effect without a GPU. Remove it.")
    has_gpu = cluster.gpus > 0
    backend = _backend(config, has_gpu, family)
    has_one_model = not config.objective.algorithm.trains_on_pairs
    has_graphs = has_gpu and has_one_model and "cuda_graphs" in backend.options.model_fields
    samples_here = "sampler" not in config.run.joined_roles
    if samples_here and not has_graphs and config.sampler.changed(["cuda_graphs"]):
        keys = ", ".join(f"model.{extension.key}" for extension in EXTENSIONS)
        raise ConfigError(
            f"sampler.cuda_graphs is for the Transformers engine on a GPU, without {keys}, XPO or "
            "DPO. Remove it."
        )
    sampler = config.sampler.for_hardware(backend=backend, has_gpu=has_gpu)
    teacher = config.teacher.model_copy(update={"engine": _teacher_engine(config, cluster, family)})
    return replace(plan, config=config.model_copy(update={"sampler": sampler, "teacher": teacher}))


def faster_engines(config: Config) -> list[str]:
    """Return advice on each engine that `auto` would use on a GPU, were it installed."""
    passed_over = {} if config.extension else config.sampler.passed_over(has_gpu=True)
    return [
        f"{backend.title} would sample faster here: make setup EXTRAS={backend.package}"
        for backend in passed_over
        if backend.package
    ]


def _backend(config: Config, has_gpu: bool, family: str | None) -> Backend:
    if config.extension:
        return config.extension.backend
    for backend, reason in config.sampler.passed_over(has_gpu=has_gpu).items():
        if idle := config.sampler.changed(backend.options.model_fields):
            raise ConfigError(f"sampler.{idle[0]} is for {backend.title}, but {reason}.")
    suits_vllm = all(each.vllm_takes_pixels for each in FAMILIES if each.name == family)
    if not (suits_vllm or config.sampler.changed(VllmOptions.model_fields)):
        return config.sampler.backend
    return config.sampler.backend_for_hardware(has_gpu=has_gpu)


def _teacher_engine(config: Config, cluster: Cluster, family: str | None) -> str:
    teacher = config.teacher
    if teacher.engine != "auto":
        return teacher.engine
    if teacher.changed(VllmOptions.model_fields):
        if reason := VllmBackend().why_unsuitable(has_gpu=cluster.gpus > 0):
            raise ConfigError(f"The teacher's options are for vLLM, but {reason}.")
        return "vllm"
    suits_vllm = all(each.vllm_takes_pixels for each in FAMILIES if each.name == family)
    # vLLM reserves memory, and a teacher on the only GPU must take as little as it can.
    return EngineSettings().backend_for_hardware(has_gpu=suits_vllm and cluster.gpus > 1).name


def teacher_gpus(config: Config, roles: list[Role]) -> int:
    """Return how many GPUs the teachers would have to themselves."""
    if not config.teaching or all(map(is_url, config.teaching.models.values())):
        return 0
    return roles.count("teacher") * config.teacher.inf_tp_size


def gpus_by_role(config: Config, roles: list[Role], gpus: int) -> dict[Role, float]:
    """Return each process's GPUs: its own if there are enough, else a share of one.

    Teachers have GPUs of their own, unless there is only one.
    """
    wanted, width = teacher_gpus(config, roles), config.teacher.inf_tp_size
    if not wanted or (not gpus and width == 1):
        return _gpus_of_others(config, roles, gpus) | {"teacher": 0}
    ranks = config.learner.world_size if "learner" in roles else int("sampler" in roles)
    if gpus >= wanted + ranks:
        return _gpus_of_others(config, roles, gpus - wanted) | {"teacher": width}
    if gpus != 1 or width > 1 or (ranks and config.teacher.engine == "vllm"):
        raise ConfigError(
            f"The teachers need {wanted} GPUs of their own beside the learner's, but the cluster "
            f"has {gpus} in all. Lower teacher.replicas or teacher.inf_tp_size, or name a server's "
            "URL. On a single GPU, teacher.engine must be transformers."
        )
    rest = 1 - wanted * _SHARE_OF_A_TEACHER
    others = _gpus_of_others(config, roles, gpus)
    shares = {role: _rounded_down(share * rest) for role, share in others.items()}
    return shares | {"teacher": _SHARE_OF_A_TEACHER}


def _gpus_of_others(config: Config, roles: list[Role], gpus: int) -> dict[Role, float]:
    width, samplers = config.sampler.inf_tp_size, roles.count("sampler")
    ranks = config.learner.world_size if "learner" in roles else 0
    if gpus >= (wanted := samplers * width + ranks):
        # A reward model takes a spare GPU, and otherwise runs on the CPU.
        has_model = any(reward.model for reward in config.rewards)
        spare = gpus - wanted >= roles.count("rewarder")
        return {"sampler": width, "learner": 1, "rewarder": 1 if has_model and spare else 0}
    if width > 1 and samplers:
        raise ConfigError(
            f"sampler.inf_tp_size = {width} needs {wanted} GPUs with these replicas and the "
            f"learner, but the cluster has {gpus}."
        )
    if not gpus:
        return {"sampler": 0, "learner": 0, "rewarder": 0}
    if ranks > gpus:
        raise ConfigError(f"learner.ranks = {ranks} needs as many GPUs, but there are {gpus}.")
    if ranks > 1:
        share = _rounded_down((1 - _SHARE_OF_A_RANK) / math.ceil(samplers / gpus))
        return {"sampler": share, "learner": _SHARE_OF_A_RANK, "rewarder": 0}
    share = _rounded_down(1 / math.ceil(wanted / gpus))
    return {"sampler": share, "learner": share, "rewarder": 0}


def gpu_sharing(config: Config, roles: list[Role], gpus: int, teacher_bytes: int = 0) -> Sharing:
    """Return how full those shares let a GPU get. Ray chooses who goes where."""
    shares = gpus_by_role(config, roles, gpus)
    if 0 < shares["teacher"] < 1:
        sharing = _sharing(config, roles, gpus, shares)
        return replace(sharing, teachers=roles.count("teacher"), teacher_weights=teacher_bytes)
    return _sharing(config, roles, gpus - (teacher_gpus(config, roles) if gpus else 0), shares)


def _sharing(config: Config, roles: list[Role], gpus: int, shares: dict[Role, float]) -> Sharing:
    samplers = roles.count("sampler")
    if not 0 < shares["sampler"] < 1:
        return Sharing()

    def fitting(room: float) -> int:
        return min(samplers, round(100 * room) // round(100 * shares["sampler"]))

    if "learner" not in roles:
        return Sharing(0, fitting(1))
    beside = fitting(1 - shares["learner"])
    has_other_gpus = gpus > config.learner.world_size
    is_synchronous = config.samples and config.sampler.max_staleness == 0
    return Sharing(beside, fitting(1) if has_other_gpus else beside, is_synchronous and beside > 0)


def _rounded_down(share: float) -> float:
    return math.floor(100 * share) / 100
