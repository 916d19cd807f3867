"""What the layouts rest on, as far as one process can check it."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollbook_core.errors import ConfigError, ModelError
from rollbook_core.models.kernels.attention import FlexTreeAttention, TreeAttention, visibility
from rollbook_core.models.prefix_tree import PrefixTree
from rollbook_core.models.settings import ModelSettings
from rollbook_learner.engines.activations import offloading
from rollbook_learner.engines.deepspeed_config import engine_config
from rollbook_learner.engines.meta_init import StoredWeights
from rollbook_learner.examples import examples_of
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.packing import micro_batches_of_rank
from rollbook_learner.parallel.axis import Axis
from rollbook_learner.settings import LearnerSettings
from tests.support.learning import assert_same, gradient, make_groups, make_policy
from tests.support.models import load, make_model
from tests.support.records import group, trajectory

CPU = torch.device("cpu")
USUAL_JSON = {
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
    "zero_optimization": {"stage": 2, "overlap_comm": True, "reduce_bucket_size": "auto"},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": 1.0,
    "train_batch_size": "auto",
}


def dealt(lengths, budget, replicas, whole_groups=False):
    settings, examples = ObjectiveSettings(loss="CrossEntropy"), []
    for number, sizes in enumerate(lengths):
        rows = [trajectory([number + 5] * 4, [place + 5] * n) for place, n in enumerate(sizes)]
        examples += examples_of(group([0.0] * len(rows), rows, number=number), settings, {0: 0})
    every_rank = [SimpleNamespace(replica=Axis(n, replicas), pp=Axis()) for n in range(replicas)]
    return examples, [
        micro_batches_of_rank(examples, budget, ranks, whole_groups) for ranks in every_rank
    ]


@given(
    st.lists(st.lists(st.integers(1, 60), min_size=1, max_size=5), min_size=1, max_size=8),
    st.integers(0, 200),
    st.integers(1, 5),
    st.booleans(),
)
def test_each_row_is_dealt_once_and_ranks_keep_in_step(lengths, budget, replicas, whole_groups):
    examples, by_rank = dealt(lengths, budget, replicas, whole_groups)
    given_out = [example for parts in by_rank for part in parts for example in part.examples]
    assert sorted(map(id, given_out)) == sorted(map(id, examples))
    assert len({tuple(len(part.packed) for part in parts) for parts in by_rank}) == 1


def test_ranks_get_about_as_many_tokens_however_long_the_rows():
    lengths = np.random.default_rng(0).lognormal(4, 1, (16, 8)).astype(int).clip(1, 500).tolist()
    for budget in (1000, 100_000):
        tokens = [sum(part.num_tokens for part in parts) for parts in dealt(lengths, budget, 4)[1]]
        assert max(tokens) < 1.15 * np.mean(tokens)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_sees_what_the_tree_allows_and_skips_the_rest():
    random = np.random.default_rng(0)
    prompts = [random.integers(0, 999, size) for size in (300, 128)]
    tree = PrefixTree.of(
        [np.append(p, random.integers(0, 999, n)) for p in prompts for n in (1, 290, 140)]
    )
    flex, nodes = FlexTreeAttention(tree, CPU), torch.arange(len(tree))
    query, key, value = (torch.randn(1, heads, len(tree), 16) for heads in (4, 2, 2))
    expected = TreeAttention(tree, CPU)(query, key, value, 0.3)
    torch.testing.assert_close(flex(query, key, value, 0.3), expected)

    # Only the compiled kernel reads the blocks, so they are checked apart.
    spare = -len(tree) % 128
    visible = torch.nn.functional.pad(
        visibility(nodes, nodes, torch.tensor(tree.ends)), (0, spare) * 2
    )
    blocks = visible.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).transpose(1, 2).flatten(2)
    assert flex.mask.to_dense()[0, 0].bool().equal(blocks.any(2))
    counts, places = flex.mask.full_kv_num_blocks[0, 0], flex.mask.full_kv_indices[0, 0]
    for row, whole in enumerate(blocks.all(2)):
        assert places[row, : counts[row]].tolist() == whole.nonzero()[:, 0].tolist()


@pytest.mark.parametrize("option", ["gradient_checkpointing", "activation_offloading"])
def test_saving_memory_changes_no_gradient(tiny_model, option):
    groups = make_groups(load(tiny_model), [[3, 40], [25, 7]])
    expected = gradient(make_policy(tiny_model), groups)[1]
    policy, calls = make_policy(tiny_model, **{option: True}), []
    policy.network.model.model.layers[0].mlp.up_proj.register_forward_hook(
        lambda *_: calls.append(1)
    )
    assert_same(gradient(policy, groups, **{option: True})[1], expected)
    assert len(calls) == 1 + (option == "gradient_checkpointing")


def test_an_offloaded_activation_comes_back_with_its_strides():
    hooks, dense = offloading(), torch.randn(4, 64, 32)
    for value in (dense, dense.transpose(0, 1), dense[:1, :, :30].expand(8, -1, -1)):
        back = hooks.unpack_hook(hooks.pack_hook(value))
        assert back.equal(value)
        assert back.stride() == value.stride()
    assert hooks.pack_hook(dense)[1].data_ptr() != dense.data_ptr()


def test_stored_weights_are_read_as_transformers_reads_them(tmp_path):
    folder = make_model(tmp_path, "qwen3_moe", dtype=torch.bfloat16)
    settings, expected = ModelSettings(name=str(folder)), load(folder).state_dict()
    torch.testing.assert_close(
        dict(StoredWeights(folder, settings, torch.float32).read(expected)), dict(expected)
    )

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 400}))
    with pytest.raises(ModelError, match="does not fit its config"):
        list(StoredWeights(folder, settings, torch.float32).read(expected))
    (folder / "config.json").write_text(json.dumps(config | {"decoder_sparse_step": 2}))
    with pytest.raises(ModelError, match="lacks 3 weights"):
        StoredWeights(folder, settings, torch.float32)


def config_from(folder, text, encoding="utf-8"):
    (folder / "ds.json").write_text(text, encoding)
    settings = LearnerSettings(strategy="deepspeed", deepspeed=str(folder / "ds.json"))
    return engine_config(settings, bfloat16=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_usual_deepspeed_file_is_taken_as_it_is(tmp_path, encoding):
    config = config_from(tmp_path, "// ours\r\n" + json.dumps(USUAL_JSON, indent=1), encoding)
    assert config["zero_optimization"] == {"stage": 2, "overlap_comm": True}
    assert not config.keys() & {"optimizer", "fp16", "train_batch_size"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train_batch_size": 64}, "use learner.groups_per_step"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 1e-5}}}, "use learner.learning_rate"),
        ({"fp16": {"enabled": True}}, "use model.torch_dtype"),
        ({"gradient_clipping": 0.5}, "use learner.max_grad_norm"),
        ({"zero_optimization": {"stage": 0}}, "stage to 1, 2 or 3"),
        ({"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}, "not supported"),
        ({"pipeline": {}}, "pipeline is not supported"),
        ({"aio": json.loads("[" * 40 + "]" * 40)}, "nested too deeply"),
    ],
)
def test_a_deepspeed_file_may_not_contradict_the_config(tmp_path, change, message):
    with pytest.raises(ConfigError, match=f"ds.json.*{message}"):
        config_from(tmp_path, json.dumps(USUAL_JSON | change))
