import copy

import pytest
import torch

from rollbook_core.errors import AgreementError, ConfigError, RunError
from rollbook_learner.objectives.selection import assign_advantages
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.settings import LearnerSettings
from rollbook_learner.trainer import StepInterruptedError, Trainer
from tests.support.learning import assert_same, gradient, make_groups, make_policy, train
from tests.support.models import load, make_model
from tests.support.weights import read_tensors, save_as_model

LENGTHS = [[3, 6], [4, 2], [5, 5], [1, 7]]


@pytest.fixture(scope="module")
def groups(tiny_model):
    return make_groups(load(tiny_model), LENGTHS)


def weights(policy):
    return torch.cat([value.detach().flatten() for value in policy.parameters.values()])


@pytest.mark.parametrize("lora", [False, True])
def test_a_checkpoint_resumes_to_the_very_same_weights(tiny_model, groups, lora, tmp_path):
    straight = make_policy(tiny_model, lora=lora)
    train(straight, groups, learning_rate=1e-3)
    straight.save_checkpoint(tmp_path)
    saved = {file: file.read_bytes() for file in tmp_path.rglob("*.safetensors")}
    resumed = make_policy(tiny_model, lora=lora, checkpoint=tmp_path)
    for policy in (straight, resumed):
        train(policy, groups[:2], learning_rate=1e-3)
    assert torch.equal(weights(resumed), weights(straight))
    assert all(file.read_bytes() == content for file, content in saved.items())


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2"])
@pytest.mark.parametrize("lora", [False, True])
def test_published_weights_load_with_the_stock_libraries(family, lora, tmp_path):
    base = make_model(tmp_path / "base", family)
    policy = make_policy(base, lora=lora)
    train(policy, make_groups(load(base), LENGTHS), learning_rate=1e-2)
    policy.save_weights(tmp_path / "out") if lora else save_as_model(policy, tmp_path / "out")
    loaded = load(base, tmp_path / "out") if lora else load(tmp_path / "out")
    ids = torch.tensor([[5, 6, 7, 8]])
    with torch.no_grad():
        torch.testing.assert_close(loaded(ids).logits, policy.lm.model(ids).logits)
        assert (loaded(ids).logits - load(base)(ids).logits).abs().max() > 0.01


def test_tiny_steps_from_a_bfloat16_checkpoint_move_the_weights_as_in_float32(tmp_path):
    folder = make_model(tmp_path / "model", dtype=torch.bfloat16)
    batch, moved = make_groups(load(folder), [[3, 6]]), {}
    for dtype in ("bfloat16", "float32"):
        policy = make_policy(folder, dtype=dtype)
        before = weights(policy)
        for _ in range(100):
            train(policy, batch, {"loss": "CrossEntropy"}, learning_rate=1e-6)
        moved[dtype] = weights(policy) - before
        policy.save_weights(tmp_path / dtype)
        policy.save_checkpoint(tmp_path / f"{dtype}-checkpoint")
    assert moved["bfloat16"].abs().median() > 5e-5
    assert torch.cosine_similarity(moved["bfloat16"], moved["float32"], dim=0) > 0.98
    for name, dtype in {
        "bfloat16": torch.bfloat16,
        "bfloat16-checkpoint/weights": torch.float32,
    }.items():
        assert {v.dtype for v in read_tensors(tmp_path / name).values()} == {dtype}


def test_the_frozen_base_stays_bit_identical_over_100_lora_publishes(tiny_model, groups, tmp_path):
    policy = make_policy(tiny_model, lora=True)
    frozen = {n: p for n, p in policy.lm.model.named_parameters() if not p.requires_grad}
    before = copy.deepcopy(frozen)
    for _ in range(100):
        train(policy, groups[:1], learning_rate=1e-3)
        policy.save_weights(tmp_path)
    assert len(frozen) > 10
    assert all(torch.equal(frozen[name], before[name]) for name in frozen)


def test_under_lora_the_reference_is_the_model_with_its_adapter_off(tiny_model, groups, tmp_path):
    import shutil

    shared = make_policy(tiny_model, lora=True, reference=tiny_model)
    apart = make_policy(
        tiny_model, lora=True, reference=shutil.copytree(tiny_model, tmp_path / "copy")
    )
    assert shared.engines == [shared.engine]
    for policy in (shared, apart):
        assert train(policy, groups, {"kl_coef": 1}, learning_rate=1e-2).metrics["kl"] < 1e-6
    (outcome, ours), (_, expected) = (gradient(p, groups, {"kl_coef": 1}) for p in (shared, apart))
    assert outcome.metrics["kl"] > 0.01
    assert_same(ours, expected, 1e-3)


def test_mini_batches_and_passes_equal_that_many_single_updates(tiny_model, groups):
    together, apart = make_policy(tiny_model), make_policy(tiny_model)
    outcome = train(together, groups, learning_rate=1e-3, mini_batches=2, num_iterations=2)
    for part in [groups[0::2], groups[1::2]] * 2:
        train(apart, part, learning_rate=1e-3)
    assert torch.equal(weights(together), weights(apart))
    assert outcome.trained_tokens == sum(map(sum, LENGTHS))


def test_a_recomputed_proximal_policy_is_the_one_before_the_first_update(tiny_model):
    exact = make_groups(load(tiny_model), LENGTHS, noise=0)
    policies = {name: make_policy(tiny_model) for name in ("behaviour", "recompute")}
    for name, policy in policies.items():
        before = weights(policy)
        outcome = train(
            policy, exact, {"proximal": name}, learning_rate=1e-3, mini_batches=2, num_iterations=2
        )
        assert outcome.metrics["clip_ratio"] > 0
    assert_same(*(weights(policy) - before for policy in policies.values()), 1e-2)


def test_with_one_update_a_recomputed_proximal_policy_never_clips(tiny_model, groups):
    policy = make_policy(tiny_model)
    assert gradient(policy, groups)[0].metrics["clip_ratio"] > 0
    assert gradient(policy, groups, {"proximal": "recompute"})[0].metrics["clip_ratio"] == 0


def test_gradients_are_clipped_and_the_norm_before_it_is_logged(tiny_model, groups):
    policy = make_policy(tiny_model)
    _, whole = gradient(policy, groups)
    outcome, clipped = gradient(policy, groups, max_grad_norm=0.01)
    assert outcome.metrics["grad_norm"] == pytest.approx(whole.norm().item(), rel=1e-4)
    assert clipped.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_two_updates_follow_the_formula_of_adamw_with_the_options_given(tiny_model, groups):
    policy = make_policy(
        tiny_model, adam_beta1=0.5, adam_beta2=0.8, adam_epsilon=1e-3, weight_decay=0.3
    )
    decays = torch.cat(
        [torch.full([p.numel()], 0.3 * (p.ndim > 1)) for p in policy.parameters.values()]
    )
    mean = square = 0
    for count, batch in enumerate((groups[:2], groups[2:]), 1):
        before, (_, slope) = weights(policy), gradient(policy, batch)
        mean, square = 0.5 * mean + 0.5 * slope, 0.8 * square + 0.2 * slope**2
        step = mean / (1 - 0.5**count) / ((square / (1 - 0.8**count)).sqrt() + 1e-3)
        train(policy, batch, learning_rate=1e-2)
        assert_same(before - weights(policy), 1e-2 * (step + decays * before))


def test_a_scheduled_coefficient_acts_and_is_logged(tiny_model, groups):
    policy, falling = make_policy(tiny_model), {"schedule": "linear", "max": 0.5, "min": 0.1}
    outcome, ours = gradient(policy, groups, {"epsilon": falling}, done=3, max_steps=5)
    assert outcome.metrics["epsilon"] == pytest.approx(0.2)
    assert_same(ours, gradient(policy, groups)[1])


def test_a_users_loss_gets_what_it_asks_for_and_a_nan_skips_the_step(tiny_model, groups, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def imitate(logprobs): return -logprobs\n"
        "def nan(logprobs, **_): return logprobs.sqrt()\n"
        "def scalar(logprobs): return logprobs.sum()\n"
        "def greedy(logits): return logits\n"
    )
    policy, name = make_policy(tiny_model), f"{tmp_path}/mine.py"
    before = weights(policy)
    _, ours = gradient(policy, groups, {"loss": f"{name}:imitate"})
    assert_same(ours, gradient(policy, groups, {"loss": "CrossEntropy"})[1])

    outcome = train(policy, groups, {"loss": f"{name}:nan"})
    assert (outcome.skip_reason, outcome.metrics["skipped_updates"]) == ("non_finite_gradient", 1)
    assert torch.equal(weights(policy), before)
    with pytest.raises(RunError, match="one loss for each token"):
        train(policy, groups, {"loss": f"{name}:scalar"})
    with pytest.raises(ConfigError, match="asks for 'logits'"):
        train(policy, groups, {"loss": f"{name}:greedy"})


def test_on_policy_tokens_that_disagree_stop_the_step_before_any_update(tiny_model, groups):
    policy = make_policy(tiny_model)
    before = weights(policy)
    with pytest.raises(AgreementError, match="Likely cause"):
        train(policy, groups, ages={0: 0})
    assert torch.equal(weights(policy), before)


def test_a_stop_request_gives_up_the_step_before_any_update(tiny_model, groups):
    policy, objective, answers = make_policy(tiny_model), ObjectiveSettings(), iter([False, True])
    trainer = Trainer(
        policy, objective, LearnerSettings(micro_batch_tokens=1), lambda: next(answers)
    )
    with pytest.raises(StepInterruptedError):
        trainer.train_step(
            [assign_advantages(each, objective, 0, None) for each in groups], 0, {0: 1}
        )
    assert policy.updates == 0
