"""The table of strategies, and a user's DeepSpeed file."""

import json
from typing import get_args

import pytest

from rollbook_core.errors import ConfigError
from rollbook_learner.engines.deepspeed_config import engine_config
from rollbook_learner.engines.sharded import ShardedEngine
from rollbook_learner.engines.strategies import STRATEGIES
from rollbook_learner.settings import LearnerSettings

USUAL_JSON = {
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
    "zero_optimization": {"stage": 2, "overlap_comm": True, "reduce_bucket_size": "auto"},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": 1.0,
    "train_batch_size": "auto",
}


def test_each_value_of_the_strategy_key_has_an_engine():
    assert set(get_args(LearnerSettings.model_fields["strategy"].annotation)) == set(STRATEGIES)
    for strategy in STRATEGIES.values():
        assert issubclass(strategy.engine_class(), ShardedEngine)
        assert set(strategy.options) <= set(LearnerSettings.model_fields)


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
