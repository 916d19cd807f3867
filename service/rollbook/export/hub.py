"""Uploading a run's model or adapter to the Hugging Face Hub."""

import tempfile
from pathlib import Path

from huggingface_hub import HfApi

from rollbook.export.model import export_model
from rollbook_core.errors import ConfigError
from rollbook_storage.store import Run

# An earlier push may have left weights of another form, which a loader would prefer to these.
_REPLACED = ["*.safetensors", "*.safetensors.index.json", "adapter_config.json", "config.json"]


def push_to_hub(
    run: Run,
    repo_id: str,
    *,
    step: int | None = None,
    merge: bool = False,
    private: bool = True,
    token: str | None = None,
) -> tuple[str, str]:
    """Upload what `export_model` writes. Return what that is, and the repository's URL."""
    # Beside the run's own files, as the system's temporary folder may be too small for a model.
    beside = run.store.run_dir if run.store.run_dir.is_dir() else None
    with tempfile.TemporaryDirectory(prefix=".push-", dir=beside) as folder:
        what = export_model(run, Path(folder, "model"), step=step, merge=merge)
        title = f"{what} of run {run.name}"
        return what, upload(Path(folder, "model"), repo_id, title, private=private, token=token)


def upload(
    folder: Path, repo_id: str, title: str, *, private: bool, token: str | None = None
) -> str:
    api = HfApi(token=token)
    try:
        url = api.create_repo(repo_id, private=private, exist_ok=True)
        if private and not api.model_info(url.repo_id).private:
            raise ConfigError(
                f"{url.repo_id} exists and is public, so nothing was uploaded. To publish there, "
                "give --public, or private=False in Python."
            )
        api.upload_folder(
            repo_id=url.repo_id,
            folder_path=folder,
            commit_message=f"Upload {title}",
            delete_patterns=_REPLACED,
        )
    except ConfigError:
        raise
    except Exception as error:  # the hub client raises from unrelated families
        status = getattr(getattr(error, "response", None), "status_code", None)
        hint = " Run `hf auth login`, or set HF_TOKEN to a token that may write."
        cause = " ".join(str(error).split()).rstrip(".")
        raise ConfigError(
            f"Cannot push to {repo_id}: {cause}.{hint if status in (401, 403) else ''}"
        ) from error
    return str(url)
