"""Credit by turn beside credit by episode, in the game of examples/environments/rooms.py.

    python -m benchmarks.turn_credit --dir DIR [--seeds 0 1 2] [--steps 48]

The model is a random Llama of two layers, which is first taught to pick a door by chance.
"""

import argparse
import json
from pathlib import Path
from random import Random

import rollbook
from rollbook.output.terminal import table
from tests.support.models import make_model

GAME = Path(__file__).parents[1] / "examples/environments/rooms.py"
# Nothing stands between a room and the reply, so that so small a model can tell them apart.
TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}<|end|>{% endif %}"
    "{% endfor %}"
)


def aimless_player(folder: Path) -> Path:
    random, model = Random(0), make_model(folder / "random")
    (model / "chat_template.jinja").write_text(TEMPLATE)

    def walk() -> list[dict[str, str]]:
        rooms = ["Go\n\n0", *random.choices("012345", k=11)]
        turns = [[("user", room), ("assistant", random.choice("LR"))] for room in rooms]
        return [{"role": role, "content": text} for turn in turns for role, text in turn]

    walks = folder / "walks.jsonl"
    walks.write_text("".join(json.dumps({"messages": walk()}) + "\n" for _ in range(960)))
    config = {
        "run": {"dir": str(folder / "taught")},
        "model": {"name": str(model)},
        "data": {"train": str(walks)},
        "sampler": {"enable_sampling": False},
        "objective": {"loss": "CrossEntropy"},
        "learner": {"max_steps": 60, "groups_per_step": 16, "learning_rate": 5e-3}
        | {"lr_scheduler_type": "linear"},
    }
    rollbook.train(config).export(folder / "player")
    return folder / "player"


def play(arguments: argparse.Namespace, player: Path, credit: str, seed: int) -> list[float]:
    """Return the share of episodes that got out, in each quarter of the run."""
    config = {
        "run": {"dir": str(arguments.dir / f"{credit}-{seed}"), "seed": seed},
        "model": {"name": str(player)},
        "sampler": {"environment": f"{GAME}:Rooms", "max_turns": 12, "max_new_tokens": 3}
        | {"max_staleness": 0, "tool_connections": "shared"},
        "rewards": ["environment"],
        "objective": {"turn_credit": credit},
        "learner": {"max_steps": arguments.steps, "groups_per_step": 4, "max_replaced_groups": 0}
        | {"learning_rate": arguments.learning_rate},
    }
    tasks = [{"prompt": "Go", "id": number} for number in range(4 * arguments.steps)]
    episodes = rollbook.train(config, train_data=tasks).table("trajectories")
    quarters = episodes["policy_step"] * 4 // arguments.steps
    return list((episodes["reward"] > 0).groupby(quarters).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    arguments = parser.parse_args()
    player = aimless_player(arguments.dir)
    jobs = [(each, seed) for each in ("episode", "returns", "gigpo") for seed in arguments.seeds]
    lines = [[*job, *play(arguments, player, *job)] for job in jobs]
    print(table(["credit", "seed", "first quarter", "second", "third", "last"], lines))


if __name__ == "__main__":
    main()
