"""What is compared with one process. The table in docs/reference/scaling.md must match it."""

from itertools import combinations
from pathlib import Path

from tests.support.families import TITLES
from tests.support.layouts import Case

FAMILIES = ("qwen3", "qwen3_moe", "qwen2_5_vl")
AXES = {"FSDP": None, "TP": "tp_size", "PP": "pp_size", "EP": "ep_size", "CP": "cp_size"}
LORA = {"use_peft": True}
ATTENTION_LORA = LORA | {"lora_target_modules": ["q_proj", "v_proj", "o_proj"]}
# A new adapter's gradients are tiny: the default epsilon turns their rounding into part of a step.
DAMPED = {"adam_epsilon": 1e-6}
BF16 = {"torch_dtype": "bfloat16"}
GSPO = {"loss": "GSPO", "token_level_loss": False}


def layout(*axes):
    return {"ranks": 2 ** len(axes)} | {AXES[axis]: 2 for axis in axes if AXES[axis]}


def zero(stage, ranks=2, **options):
    return {"strategy": "deepspeed", "zero_stage": stage, "ranks": ranks, **options}


TABLE = {" + ".join(axes): layout(*axes) for n in (1, 2) for axes in combinations(AXES, n)}
TABLE |= {f"ZeRO-{stage}": zero(stage) for stage in (1, 2, 3)}
SINGLES = {name: each for name, each in TABLE.items() if each["ranks"] == 2}


def families_for(each):
    return ["qwen3_moe"] if "ep_size" in each else FAMILIES


def lora_for(family, each):
    splits_experts = family == "qwen3_moe" and each.keys() & {"tp_size", "ep_size"}
    return ATTENTION_LORA if splits_experts else LORA


def one_family(each):
    return families_for(each)[0]


def _cases_of(number, each):
    """Train all of each family's weights, by both losses between them, and then an adapter.

    A loss sees the same gathered log-probs in every layout. Only the way it is averaged, over
    tokens or over rows, could go wrong with one, and that does not depend on the family.
    """
    families = families_for(each)
    for family in families:
        if family != "qwen3_moe" or len(families) == 1:
            yield Case(family, each)
        if family == "qwen3_moe":
            yield Case(family, each, GSPO)
    # Each family's adapter meets each way of splitting weights. In the rest they take turns.
    splits_in_one_way = each["ranks"] == 2 and each.get("zero_stage", 3) == 3
    for family in families if splits_in_one_way else [families[number % len(families)]]:
        # Two steps, as an adapter's first matrix has no gradient while its second is zero.
        yield Case(family, each, {"kl_coef": 0.1}, lora_for(family, each), DAMPED, steps=2)


MATRIX = [case for number, each in enumerate(TABLE.values()) for case in _cases_of(number, each)]

_RECOMPUTED = {"gradient_checkpointing": True, "activation_offloading": True}
_USERS_FILE = str(Path(__file__).with_name("deepspeed.json"))
_SHAPED = {"temperature": 0.7, "top_k": 200, "repetition_penalty": 1.2, "presence_penalty": 0.3}
OTHERS = [
    case
    for each in SINGLES.values()
    for case in (
        Case(
            families_for(each)[-1],
            each,
            {"proximal": "recompute"},
            learner=_RECOMPUTED | {"mini_batches": 2},
        ),
        Case(one_family(each), each, {"loss": "DPO"}, learner={"micro_batch_tokens": 8}),
        Case(one_family(each), each, {"loss": "CrossEntropy"}, lengths=[[1]]),
    )
]
# The top k asks an engine for several log-probs in each place. The rest only need their inputs.
_TAUGHT = {"loss": "OPD", "teacher_model": "a", "teacher_top_k": 3}
_MASKED = {"token_mask": (0.7, 1.4), "row_mask": (0.5, 2), "turn_credit": "gigpo"}
OTHERS += [Case(families_for(each)[-1], each, _TAUGHT | _MASKED) for each in SINGLES.values()]
OTHERS += [
    Case("qwen3", layout("TP", "CP"), _TAUGHT, LORA, DAMPED),
    Case(
        "qwen3",
        layout("FSDP", "PP"),
        _TAUGHT | _MASKED | {"teacher_top_k": 0},
        learner={"mini_batches": 2},
    ),
]
# Replay must reach a layer that is run again, and its metrics count each row once.
_REPLAYED = {"gradient_checkpointing": True, "output_router_logits": True, "mini_batches": 2}
OTHERS += [
    Case("qwen3_moe", each, {"proximal": "recompute"}, learner=_REPLAYED)
    for each in (*map(layout, ("FSDP", "TP", "PP", "CP")), zero(3))
]
OTHERS += [Case("qwen3", layout(axis), sampling=_SHAPED) for axis in ("TP", "CP")]
OTHERS += [Case("qwen3", layout(axis), constrained=True) for axis in ("TP", "CP")]
OTHERS += [
    Case(family, layout(*axes))
    for family in ("llama", "qwen2", "qwen3_vl", "idefics3")
    for axes in (("TP", "CP"), ("FSDP", "PP"))
]
OTHERS += [
    Case(family, each) for family in ("gpt2", "mistral") for each in (layout("FSDP"), zero(3))
]
OTHERS += [
    Case(family, each, learner={"gradient_checkpointing": True} | DAMPED)
    for family in ("gemma3", "gemma4", "qwen3_5_text")
    for each in (layout("FSDP"), zero(3))
]
OTHERS += [
    Case(
        family,
        layout("FSDP"),
        model=LORA,
        learner={"gradient_checkpointing": True} | DAMPED,
        steps=2,
    )
    for family in ("qwen3_5_text", "phi3")
]
_VERY_DAMPED = {"adam_epsilon": 1e-4}  # Gemma 4 magnifies the rounding of a first step
# The table in docs/reference/models.md has these.
EVERY_FAMILY = [
    Case(
        family,
        layout("FSDP"),
        model=model,
        learner=_VERY_DAMPED,
        lengths=[[9, 2], [3, 1]],
        steps=steps,
    )
    for family in TITLES
    for model, steps in (({}, 1), (LORA, 2))
]
OTHERS += EVERY_FAMILY
OTHERS += [
    Case("qwen2_5_vl", each, model={option: True}, steps=2)
    for option in ("fix_vit", "freeze_vision_modules")
    for each in (layout("FSDP"), layout("PP"), zero(3))
]
OTHERS += [
    Case("qwen3", zero(1, offload_optimizer=True), steps=2),
    Case("qwen3", zero(2, offload_optimizer=True), steps=2),
    Case("qwen3", zero(3, offload_optimizer=True, offload_param=True), steps=2),
    Case("qwen2_5_vl", {"strategy": "deepspeed", "ranks": 2, "deepspeed": _USERS_FILE}, steps=2),
    Case("qwen3", {"ranks": 4}),
    Case("qwen3_deep", {"pp_size": 4}),
    Case("qwen3_deep", layout("PP"), learner={"num_iterations": 2}),  # two layers in a stage
    Case("qwen3", {"cp_size": 4}),  # more ranks than key-value heads
    Case("qwen3_moe", {"ep_size": 4}),
    *(Case("qwen2_5_vl", zero(stage, 4)) for stage in (2, 3)),
]

_SPLIT, _ZERO = Case("qwen3", layout("TP")), Case("qwen3", zero(3))
_EXPERTS = Case("qwen3_moe", layout("EP"))
_ADAPTER = Case("qwen3", layout("PP"), model=LORA, learner=DAMPED)
RESUMED = [
    *(_SPLIT, _ZERO, _EXPERTS, _ADAPTER),
    *(Case("qwen3", each, resumes=_SPLIT) for each in (layout("FSDP"), zero(1), zero(2), zero(3))),
    Case("qwen3", layout("FSDP", "PP"), resumes=_ZERO),
    Case("qwen3_moe", layout("TP", "EP"), resumes=_EXPERTS),
    Case("qwen3", layout("FSDP", "TP"), model=LORA, learner=DAMPED, resumes=_ADAPTER),
]
_SLOW = {"learning_rate": 1e-6}
ROUNDED = [Case(one_family(each), each, model=BF16, learner=_SLOW) for each in SINGLES.values()]
ROUNDED += [
    Case("qwen3", each, model=BF16 | ATTENTION_LORA, learner=_SLOW)
    for each in (layout("TP"), layout("PP"), zero(1), zero(3))
]
