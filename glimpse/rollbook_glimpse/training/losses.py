"""The predictor's losses and metrics, as pure functions of an image's logits and its box mask."""

import torch
from torch import Tensor

from rollbook_glimpse.settings import GlimpseObjectiveSettings

_SMOOTHING = 1e-6


def dice(logits: Tensor, target: Tensor) -> Tensor:
    chances = logits.sigmoid()
    overlap, total = (chances * target).sum(-1), chances.sum(-1) + target.sum(-1)
    return 1 - (2 * overlap + _SMOOTHING) / (total + _SMOOTHING)


def bce(logits: Tensor, target: Tensor) -> Tensor:
    by_token = torch.nn.functional.binary_cross_entropy_with_logits(
        logits, target.expand_as(logits), reduction="none"
    )
    return by_token.mean(-1)


def loc_losses(logits: Tensor, target: Tensor, settings: GlimpseObjectiveSettings) -> Tensor:
    """From [heads, tokens] logits to a loss for each head."""
    if settings.loc_loss_class != "MaskLoss":
        return (dice if settings.loc_loss_class == "DiceLoss" else bce)(logits, target)
    overlap = settings.loc_dice_weight * dice(logits, target)
    return overlap + settings.loc_bce_weight * bce(logits, target)


def box_metrics(predicted: Tensor, target: Tensor) -> dict[str, float]:
    """Both hold the tokens of all images, so that the counts are pooled."""
    hits, said, wanted = (int(each.sum()) for each in (predicted & target, predicted, target))
    shares = {
        "box/precision": (hits, said),
        "box/recall": (hits, wanted),
        "box/f1": (2 * hits, said + wanted),
        "box/iou": (hits, said + wanted - hits),
    }
    return {name: part / whole if whole else 0.0 for name, (part, whole) in shares.items()}
