"""A GRPO script as one writes it for TRL, with only its imports, config and call changed.

docs/guides/from-trl-or-verl.md shows those changes. It trains in a few minutes on a CPU:

    python examples/from_trl.py
"""

# ruff: noqa: ANN001, ANN003, ANN201, ANN202

import re

from datasets import Dataset

import rollbook

SYSTEM = {"role": "system", "content": "Answer with a number."}


def to_chat(row):
    question = {"role": "user", "content": f"What is {row['a']} + {row['b']}?"}
    return {"prompt": [SYSTEM, question], "solution": str(row["a"] + row["b"])}


pairs = [{"a": a, "b": b} for a in range(2, 22) for b in range(2, 22)]
dataset = Dataset.from_list(pairs).map(to_chat).train_test_split(test_size=32, seed=0)


def accuracy(completions, solution, log_metric, log_extra, **kwargs):
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    answers = [found[-1] if found else None for found in numbers]
    log_extra("answer", answers)
    log_metric("answered", sum(answer is not None for answer in answers) / len(answers))
    return [float(answer == right) for answer, right in zip(answers, solution, strict=True)]


def get_brevity_reward(characters):
    def brevity(completions, **kwargs):
        return [-len(completion[0]["content"]) / characters for completion in completions]

    return brevity


config = {
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "use_peft": True},
    "sampler": {"num_generations": 8, "max_new_tokens": 16},
    "learner": {"groups_per_step": 4, "learning_rate": 3e-4, "max_steps": 20},
}
result = rollbook.train(
    config,
    train_data=dataset["train"],
    eval_data=dataset["test"],
    rewards=[accuracy, (get_brevity_reward(80), 0.2)],
)
result.export("adder")
