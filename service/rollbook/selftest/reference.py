"""What a model must give: Transformers' own forward pass, a row at a time, in float32 on a CPU."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from rollbook_core.types import Experts, Ids, Sampling

# A mixture's gate weights, from its router's logits and the experts that are used.
Gate = Callable[[Tensor, Tensor], Tensor]


def load(folder: Path, adapter: Path | None = None) -> PreTrainedModel:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if adapter is not None:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    return model.eval()


def reference_logprobs(
    model: PreTrainedModel, tokens: Ids, start: int, sampling: Sampling
) -> Tensor:
    """Return [len(tokens) - start, vocabulary] log-probs, by Transformers' own processors."""
    ids = torch.tensor(np.asarray(tokens), dtype=torch.long)[None]
    logits = model(input_ids=ids, use_cache=False).logits[0]
    warpers = [transformers.TemperatureLogitsWarper(float(sampling.temperature or 1))]
    if sampling.min_p:
        warpers.append(transformers.MinPLogitsWarper(sampling.min_p))
    if sampling.top_k:
        warpers.append(transformers.TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        warpers.append(transformers.TopPLogitsWarper(sampling.top_p))
    repetition = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
    rows = []
    for position in range(start, ids.shape[1]):
        # Unique, because the processor's backward would count a repeated id twice.
        row = repetition(ids[0, :position].unique()[None], logits[position - 1 : position])
        counts = ids[0, start:position].bincount(minlength=row.shape[-1])
        row = row - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
        for warper in warpers:
            row = warper(ids[:, :position], row)
        rows.append(row.log_softmax(-1))
    return torch.cat(rows)


def reference_chosen(model: PreTrainedModel, tokens: Ids, start: int, sampling: Sampling) -> Tensor:
    """Return the log-probs of `tokens[start:]`."""
    chosen = torch.tensor(np.asarray(tokens[start:]), dtype=torch.long)[:, None]
    return reference_logprobs(model, tokens, start, sampling).gather(-1, chosen)[:, 0]


def softmax_gate(logits: Tensor, used: Tensor) -> Tensor:
    return logits.softmax(-1).gather(-1, used)


def run_row(
    model: PreTrainedModel, tokens: Ids, experts: Experts | None = None, gate: Gate = softmax_gate
) -> tuple[Tensor, dict[int, Experts]]:
    """Return the log-probs of `tokens[1:]`, and by layer the experts that any routers chose.

    With `experts`, those are used in their place.
    """
    own, hooks = {}, []

    def route(number: int, _router: object, _inputs: object, output: tuple[Tensor, ...]) -> object:
        logits, _, chosen = output
        own[number] = np.sort(chosen.numpy())
        if experts is None:
            return output
        used = torch.tensor(experts[:, number]).long()
        return logits, gate(logits, used), used

    for number, layer in enumerate(model.get_decoder().layers):
        if router := getattr(layer.mlp, "gate", getattr(layer.mlp, "router", None)):
            hooks.append(router.register_forward_hook(partial(route, number)))
    ids = torch.tensor(np.asarray(tokens), dtype=torch.long)
    logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
    for hook in hooks:
        hook.remove()
    return logits.log_softmax(-1).gather(-1, ids[1:, None])[:, 0], own


def relative_error(ours: Tensor, theirs: Tensor) -> float:
    ours, theirs = ours.detach().float().cpu(), theirs.detach()
    return float((ours - theirs).norm() / theirs.norm())


def worst(errors: list[float]) -> float:
    """Unlike `max`, this never passes over a NaN."""
    return float(np.max(errors))
