"""The weights that pruning adds to a model, which are saved apart from it."""

import pickle
from pathlib import Path

import torch
from torch import Tensor, nn

from rollbook_core.errors import ModelError, first_line
from rollbook_glimpse.design import WEIGHTS, PredictorConfig
from rollbook_glimpse.fusers import EPSILON, DummyFuser, Fuser

_MODULES = ("attn_fuser", "le_proj", "le_norm")
_EMBEDDINGS = "learnable_embeddings"


class Predictor(nn.Module):
    """It is kept and run in float32, whatever the model's precision."""

    def __init__(self, predictor_config: PredictorConfig) -> None:
        super().__init__()
        self.predictor_config, design, width = (
            predictor_config,
            predictor_config.design,
            predictor_config.sizes.hidden_size,
        )
        is_dummy = design.attn_fuse_type == "AttnFuserDummy"
        # Every worker must make the same one, since version 0 is never published.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            shape = len(predictor_config.le_layers), design.le_length, width
            self.learnable_embeddings = nn.Parameter(0.02 * torch.randn(shape))
            self.le_proj = nn.Linear(width, width)
            norm = nn.RMSNorm if design.le_norm_type == "rmsnorm" else nn.LayerNorm
            self.le_norm = norm(width, EPSILON)
            self.attn_fuser = (DummyFuser if is_dummy else Fuser)(predictor_config)
            for linear in (each for each in self.modules() if isinstance(each, nn.Linear)):
                nn.init.xavier_uniform_(linear.weight)
                if linear.bias is not None:
                    nn.init.zeros_(linear.bias)

    def embeddings(self) -> Tensor:
        """Return the [le_layers, le_length, width] glimpse tokens, before dropout."""
        embeddings: Tensor = self.le_norm(self.le_proj(self.learnable_embeddings))
        return embeddings

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.predictor_config.save(folder)
        tensors: dict[str, Tensor | dict[str, Tensor]] = {
            name: {key: value.cpu() for key, value in getattr(self, name).state_dict().items()}
            for name in _MODULES
        }
        tensors[_EMBEDDINGS] = self.learnable_embeddings.detach().cpu()
        torch.save(tensors, folder / WEIGHTS)

    def load(self, folder: Path) -> None:
        self.load_state_dict(self.read(folder))

    def read(self, folder: Path) -> dict[str, Tensor]:
        file = folder / WEIGHTS
        try:
            # Tensors only: a pickle could run code.
            saved = torch.load(file, map_location="cpu", weights_only=True)
            flat = {f"{name}.{k}": v for name in _MODULES for k, v in saved[name].items()}
            flat[_EMBEDDINGS] = saved[_EMBEDDINGS]
            shapes = {(name, value.shape) for name, value in flat.items()}
            not_finite = [name for name, value in flat.items() if not value.isfinite().all()]
        except pickle.UnpicklingError:
            raise ModelError(f"{file} is not a predictor: it is no file of tensors.") from None
        except Exception as error:  # noqa: BLE001 - a damaged file makes torch raise almost any
            raise ModelError(f"{file} is not a predictor: {first_line(error)}") from None
        if differing := sorted(shapes ^ {(k, v.shape) for k, v in self.state_dict().items()}):
            raise ModelError(f"{file} does not fit its config or the model, at {differing[0][0]}.")
        if not_finite:
            raise ModelError(f"{file} has numbers that are not finite, in {not_finite[0]}.")
        return flat
