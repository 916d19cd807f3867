"""Where the definitions coincide, the installed TRL must give the same loss and gradient.

TRL has neither the window nor the weight cap, so the cap is set beyond reach.
"""

import numpy as np
import pytest
import torch

from tests.support.learning import assert_same, flat_gradient, gradient, make_groups, make_policy
from tests.support.models import load, make_model, make_tokenizer, reference_chosen

ROW_MEANS = {"token_level_loss": False}
CASES = {
    "GRPO by token": ({}, {"loss_type": "dapo"}),
    "GRPO by row with KL": (ROW_MEANS | {"kl_coef": 0.3}, {"loss_type": "grpo", "beta": 0.3}),
    "GSPO": (
        ROW_MEANS | {"loss": "GSPO"},
        {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    ),
    # TRL reads CISPO's upper bound as the ratio itself.
    "CISPO": ({"loss": "CISPO"}, {"loss_type": "cispo", "epsilon_high": 1.3}),
}


def trl_trainer(folder, options, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    fixed = {"epsilon": 0.2, "epsilon_high": 0.3, "use_bias_correction_kl": False}
    arguments = GRPOConfig(
        tmp_path,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        **fixed | options,
    )
    trainer = GRPOTrainer(
        load(folder),
        lambda completions, **_: [0.0] * len(completions),
        arguments,
        Dataset.from_dict({"prompt": ["unused"] * 8}),
        processing_class=make_tokenizer(),
    )
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    return trainer


def padded_batch(groups, reference):
    columns = {}
    for each in groups:
        rewards = np.array([record.reward for record in each.records])
        advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
        for record, advantage in zip(each.records, advantages, strict=True):
            [row], sampling = record.trajectory.rows, record.trajectory.sampling
            ids, start = torch.tensor(row.tokens, dtype=torch.long), row.spans[0].start
            values = {
                "prompt_ids": ids[:start],
                "prompt_mask": torch.ones(start, dtype=torch.long),
                "completion_ids": ids[start:],
                "completion_mask": torch.ones(len(ids) - start, dtype=torch.long),
                "old_per_token_logps": torch.tensor(row.spans[0].logprobs),
                "ref_per_token_logps": reference_chosen(
                    reference, row.tokens, start, sampling
                ).detach(),
                "advantages": torch.tensor([advantage], dtype=torch.float32),
            }
            for name, value in values.items():
                columns.setdefault(name, []).append(value)
    batch = {
        name: torch.nn.utils.rnn.pad_sequence(
            rows, True, padding_side="left" if "prompt" in name else "right"
        )
        for name, rows in columns.items()
    }
    return batch | {"num_items_in_batch": batch["completion_mask"].sum()}


@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradient_agree_with_trl(case, tiny_model, tmp_path):
    ours, theirs = CASES[case]
    reference = make_model(tmp_path / "reference", seed=1)
    groups = make_groups(load(tiny_model), [[1, 3, 20, 2], [1, 1, 9], [2, 1, 30]], noise=0.6)
    policy = make_policy(tiny_model, reference=reference)
    outcome, found = gradient(policy, groups, ours | {"importance_weight_cap_ratio": 1e9})

    trainer = trl_trainer(tiny_model, theirs, tmp_path)
    loss = trainer.compute_loss(trainer.model, padded_batch(groups, load(reference)))
    loss.backward()

    assert outcome.metrics["clip_ratio"] > 0
    assert outcome.loss == pytest.approx(loss.item(), abs=1e-5)
    assert_same(found, flat_gradient(trainer.model.parameters()))
