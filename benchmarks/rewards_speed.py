"""Time the rewarder through a store, and every rule on degenerate completions."""

import argparse
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from rollbook_core.types import Row, Sampling, Span, Task, Trajectory
from rollbook_rewarder.reward import Request
from rollbook_rewarder.rules import RULES
from rollbook_rewarder.scorer import Scorer
from rollbook_rewarder.settings import RewarderSettings, RewardSettings
from rollbook_rewarder.worker import Rewarder
from rollbook_storage.db import schema
from rollbook_storage.queries import reports
from rollbook_storage.queues.groups import insert_trajectories
from rollbook_storage.queues.tasks import TaskOrder, add_dataset, draw_tasks
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Run, Store

GROUP_SIZE = 8
COMPLETION = "She sells 16 - 3 - 4 = 9 eggs, and earns 9 * 2 = $18 for them. " * 5
PIECES = ["1", ",", "1,000", "1.", "1 to ", " ", "\n", "a", "A ", "-", "[", "[1,", "{", "`"]
PIECES += ["<answer>", "</answer>", "<think>", "<timestep>", "answer ", "\\boxed{"]
FRAMES = ["{0}{0}", "<think><timestep>{0}</think><answer>answer{0}</answer>"]
ANSWERS = {
    "single_choice": "B",
    "mqa_answer_reward": "B",
    "action_reward": {"action_type": "wait"},
    "iou": [1, 2],
    "iou_v2": [1, 2],
    "one_box_iou": [0, 0, 1, 1],
}


def fill(run: Run, count: int) -> None:
    order = TaskOrder(None)
    add_dataset(run, "train", "", "", (Task(str(i), "How much?", 18) for i in range(count)), order)
    row = Row(np.arange(200, dtype=np.int32), (Span(72, 0, np.zeros(128, np.float32)),))
    members = [Trajectory((row,), COMPLETION, "stop", Sampling(128), 0)] * GROUP_SIZE
    with run.change() as db:
        run.update(db, status="running")
        draw_tasks(db, run, order, count)
        sampled = schema.groups.update().filter_by(run_id=run.id).values(status="sampled")
        ids = db.scalars(sampled.returning(schema.groups.c.id)).all()
        insert_trajectories(db, dict.fromkeys(ids, members))


def through_the_store(url: str | None, reward: str, count: int) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Store(StoreSettings(database_url=url), Path(folder), create=True) as store,
        ThreadPoolExecutor(1) as thread,
    ):
        run = store.ensure_run(f"benchmark-{uuid.uuid4().hex[:8]}")
        fill(run, count)
        began = time.perf_counter()
        worker = thread.submit(Rewarder(run, [RewardSettings(name=reward)], RewarderSettings()).run)
        try:
            while not worker.done() and reports.progress(run).queues.get("scored") != count:
                time.sleep(0.1)
            seconds, busy = time.perf_counter() - began, time.process_time()
            time.sleep(3)
            idle = (time.process_time() - busy) / 3
        finally:
            with run.change() as db:
                run.update(db, status="finished")
        worker.result()
    rate = count * GROUP_SIZE / seconds
    print(f"{reward} through the store: {rate:,.0f} scores a second; idle, {idle:.1%} of a core")


def degenerate() -> None:
    print("CPU ms on the worst input at 1 MB, and on the same at 4 MB:")
    for name in RULES:
        with Scorer([RewardSettings(name=name, weight=1)]) as scorer:
            cases = ((frame, piece) for frame in FRAMES for piece in PIECES)
            worst, frame, piece = max((_cost(scorer, *case, 10**6), *case) for case in cases)
            larger = _cost(scorer, frame, piece, 4 * 10**6)
        print(f"  {name:28} {worst:6.0f} {larger:6.0f}  {piece!r}")


def _cost(scorer: Scorer, frame: str, piece: str, size: int) -> float:
    [reward] = scorer.rewards
    text = frame.format(piece * (size // 2 // len(piece)))
    columns = {"task_type": "mqa"} if reward.label == "mqa_answer_reward" else {"duration": 9}
    task = Task("", "", ANSWERS.get(reward.label, "4"), columns)
    request = Request(task, [text, f"b {text}"] if reward.scores_whole_group else [text])
    began = time.process_time()
    assert scorer.score(request)[0].reward is not None
    return (time.process_time() - began) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["store", "degenerate"])
    parser.add_argument("--url", help="a scratch Postgres database (default: SQLite)")
    parser.add_argument("--reward", default="last_number")
    parser.add_argument("--groups", type=int, default=2500)
    arguments = parser.parse_args()
    if arguments.part == "store":
        through_the_store(arguments.url, arguments.reward, arguments.groups)
    else:
        degenerate()


if __name__ == "__main__":
    main()
