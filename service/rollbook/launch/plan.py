"""Everything that workers need to know, settled once by the driver; and building each worker."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from rollbook.config import Config
from rollbook.launch.gpu_memory import Sharing, card_bytes, fit_learner, fit_sampler, limit_memory
from rollbook.preflight.datasets import task_order
from rollbook.preflight.layout import model_config
from rollbook_core.models.settings import ModelSettings
from rollbook_core.plugins import scripts
from rollbook_learner.objectives.algorithm import REFERENCE
from rollbook_learner.parallel.rendezvous import Rendezvous
from rollbook_sampler.teacher.settings import PinnedTeacher
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.runs.turns import TurnTimes
from rollbook_storage.runs.workers import Role
from rollbook_storage.store import Run
from rollbook_storage.weights.keeping import Retention

_TEARDOWN_SECONDS = 5.0  # vLLM's processes outlive a killed sampler by a moment


class Worker(Protocol):
    def run(self) -> str | None: ...


@dataclass(frozen=True)
class Plan:
    config: Config
    run_dir: Path
    model: ModelSettings  # pinned
    frozen_models: dict[str, ModelSettings] = field(default_factory=dict)  # pinned too
    eval_sets: dict[str, int] = field(default_factory=dict)  # the data sets' ids, by name
    offline_dataset_id: int | None = None
    trains: bool = True
    teachers: dict[str, PinnedTeacher] = field(default_factory=dict)
    script: scripts.Script | None = field(default_factory=scripts.current)
    sharing: Sharing = field(default_factory=Sharing)  # known once the cluster is

    @property
    def roles(self) -> list[Role]:
        config = self.config
        roles: list[Role] = ["learner"] if self.trains else []
        if config.samples or config.evaluates:
            roles += ["sampler"] * config.sampler.replicas
            roles += ["rewarder"] * config.rewarder.replicas
        if self.trains and config.teaching:
            roles += ["teacher"] * config.teacher.replicas
        return roles

    def worker(self, role: Role, run: Run, rendezvous: Rendezvous | None = None) -> Worker:
        scripts.adopt(self.script)
        if role == "learner":
            return self._learner(run, rendezvous)
        builders = {"sampler": self._sampler, "rewarder": self._rewarder, "teacher": self._teacher}
        return builders[role](run)

    def _sampler(self, run: Run) -> Worker:
        from rollbook.preflight.media import PostedTaskFitter
        from rollbook_sampler.job import SamplerJob
        from rollbook_sampler.worker import Sampler

        config, admits = self.config, self.trains and self.config.samples
        samples_pairs = admits and config.objective.algorithm.trains_on_pairs
        settings = config.sampler
        if card := self._card_bytes():
            settings = fit_sampler(self._with_pinned_model(), self.sharing, card)
        job = SamplerJob(
            self.model,
            settings,
            config.run.seed,
            task_order(config),
            self._staleness_budget() if admits else None,
            config.data.system_prompt,
            self.frozen_models[REFERENCE] if samples_pairs else None,
            config.learner.max_logprob_gap,
            PostedTaskFitter(run, self.model, config.data),
            config.data.chat_template_kwargs,
            config.extension.backend if config.extension else None,
            self._turn_times(),
            config.teaching,
        )
        return Sampler(run, job)

    def _rewarder(self, run: Run) -> Worker:
        from rollbook_rewarder.worker import Rewarder

        config = self.config
        next_role: Role = "teacher" if config.teaching else "learner"
        return Rewarder(run, config.rewards, config.rewarder, config.data.system_prompt, next_role)

    def _teacher(self, run: Run) -> Worker:
        from rollbook_sampler.teacher.worker import Teacher, TeacherJob

        teaching, has_gpu = self.config.teaching, card_bytes() > 0
        assert teaching is not None
        size = model_config(self.model).get_text_config().vocab_size
        job = TeacherJob(teaching, self.teachers, self.config.teacher, self.model, size, has_gpu)
        return Teacher(run, job)

    def _learner(self, run: Run, rendezvous: Rendezvous | None) -> Worker:
        from rollbook_learner.job import LearnerJob
        from rollbook_learner.parallel.mesh import Ranks, init_distributed
        from rollbook_learner.rank import Follower
        from rollbook_learner.trainer import Trainer
        from rollbook_learner.worker import Learner

        config, settings = self.config, self.config.learner
        ranks = init_distributed(rendezvous, settings) if rendezvous else Ranks()
        # By the smallest card, since all ranks must run the same passes.
        if card := min(ranks.all_gather_object(self._card_bytes())):
            settings, limit = fit_learner(self._with_pinned_model(), self.sharing, card)
            if limit:
                limit_memory(limit)
        job = LearnerJob(
            self.model,
            config.objective,
            settings,
            retention_of(config),
            config.run.seed,
            task_order(config),
            self._staleness_budget(),
            config.sampler.num_generations,
            self.frozen_models,
            tuple(self.eval_sets.values()),
            self.offline_dataset_id,
            has_samplers="sampler" in self.roles,
            template_kwargs=config.data.chat_template_kwargs,
            trainer_class=config.extension.trainer_class() if config.extension else Trainer,
            turn_times=self._turn_times(),
            reward_weights={each.label or each.name: each.weight for each in config.rewards},
        )
        return Learner(run, job, ranks) if ranks.is_leader else Follower(run, job, ranks)

    def _card_bytes(self) -> int:
        """Return 0 if there is no GPU's memory to divide. An extension's cannot be estimated."""
        return 0 if self.config.extension else card_bytes()

    def _with_pinned_model(self) -> Config:
        return self.config.model_copy(update={"model": self.model})

    def _turn_times(self) -> TurnTimes | None:
        times = TurnTimes(self.config.run.frozen_seconds, _TEARDOWN_SECONDS)
        return times if self.sharing.takes_turns else None

    def _staleness_budget(self) -> StalenessBudget:
        config, replaced = self.config, self.config.learner.max_replaced_groups
        return StalenessBudget(
            config.learner.groups_per_step,
            config.sampler.max_staleness,
            config.learner.max_steps,
            config.objective.max_trained_count,
            config.objective.retrained_interval,
            3 * config.learner.groups_per_step if replaced is None else replaced,
        )


def retention_of(config: Config) -> Retention:
    learner = config.learner
    return Retention(learner.save_total_limit, learner.history_bytes, learner.save_best)
