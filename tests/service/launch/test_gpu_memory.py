"""Dividing a GPU's memory: no placement that Ray may choose overcommits a card."""

import pytest
from transformers import AutoConfig

from rollbook.launch.gpu_memory import GIB, Sharing, fit_learner, fit_sampler, gpu_budget
from rollbook.launch.hardware import gpu_sharing
from tests.support.models import FAMILIES, make_model
from tests.support.recipes import recipe_on_gpus

CARD = 24 * GIB


def placed(model, gpus, *words, learner=True):
    config = recipe_on_gpus("gsm8k", f"model.name={model}", *words, gpus=gpus)
    roles = ["learner"] * learner + ["sampler"] * config.sampler.replicas
    return config, gpu_sharing(config, roles, gpus), CARD


@pytest.mark.parametrize(
    ("gpus", "words", "sharing"),
    [
        (2, "sampler.max_staleness=0", Sharing()),
        (1, "", Sharing(1, 1)),
        (1, "sampler.replicas=3", Sharing(3, 3)),
        (1, "sampler.replicas=2 sampler.max_staleness=0", Sharing(2, 2, takes_turns=True)),
        (2, "sampler.replicas=3", Sharing(1, 2)),
        (4, "sampler.replicas=8 learner.ranks=4", Sharing(2, 2)),
        (4, "sampler.replicas=3 learner.ranks=2", Sharing(1, 2)),
    ],
)
def test_the_fullest_cards_hold_their_workers(tiny_model, gpus, words, sharing):
    place = placed(tiny_model, gpus, *words.split())
    assert place[1] == sharing
    budget, (_, limit) = gpu_budget(*place), fit_learner(*place)
    assert budget.learner_fits
    assert sharing.samplers * budget.sampler < CARD
    if not sharing.is_shared:
        assert (limit, fit_sampler(*place).inf_mem_ratio) == (None, 0.85)
    elif sharing.takes_turns:
        assert budget.learner_between_steps + sharing.beside_learner * budget.sampler <= CARD
    else:
        assert budget.learner < limit < CARD - sharing.beside_learner * budget.sampler


def test_samplers_that_join_share_a_card_among_themselves(tiny_model):
    place = placed(tiny_model, 1, "sampler.replicas=4", "sampler.max_staleness=0", learner=False)
    assert place[1] == Sharing(0, 4)
    assert 4 * gpu_budget(*place).sampler == pytest.approx(0.85 * CARD)


def test_what_the_user_has_set_is_kept(tiny_model):
    words = "sampler.inf_mem_ratio=0.99", "learner.gradient_checkpointing=false"
    budget = gpu_budget(*placed(tiny_model, 1, *words))
    assert budget.sampler == pytest.approx(0.99 * CARD)
    assert (budget.learner_fits, budget.gradient_checkpointing) == (False, False)
    assert gpu_budget(*placed(tiny_model, 1, words[0])).gradient_checkpointing


def test_only_layers_with_keys_take_room_in_the_cache(tmp_path):
    folder = make_model(tmp_path, "qwen3_5_text")
    budget, config = gpu_budget(*placed(folder, 1)), AutoConfig.from_pretrained(folder)
    layers = config.layer_types.count("full_attention")
    assert 0 < layers < config.num_hidden_layers
    numbers = 2 * layers * config.num_key_value_heads * config.head_dim
    assert budget.cache_tokens == budget.cache // (2 * numbers)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_architecture_gets_a_budget(family, tmp_path):
    place = placed(make_model(tmp_path, family), 1, "model.use_peft=false")
    assert gpu_budget(*place).sampler == pytest.approx(CARD / 2)
