"""The `scorer_agent` of an agent config file."""

import os
import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from rollbook_core.errors import ConfigError
from rollbook_rewarder.settings import JudgeSettings


def read_scorer_agent(path: str) -> tuple[JudgeSettings, str | None]:
    """Return the judge and its prompt template. Errors quote nothing, as the file holds keys."""
    where = f"rewarder.agent_config_path: {path}"
    try:
        content = yaml.safe_load(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise ConfigError(f"{where}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f" at line {mark.line + 1}" if mark else ""
        raise ConfigError(f"{where} is not valid YAML{line}.") from None
    agent = content.get("scorer_agent") if isinstance(content, dict) else None
    if not isinstance(agent, dict):
        raise ConfigError(f"{where} has no `scorer_agent` section.")
    if not isinstance(template := agent.pop("judge_prompt_template", None), str | None):
        raise ConfigError(f"{where}: scorer_agent.judge_prompt_template must be text.")
    try:
        return JudgeSettings.model_validate(_expand(agent, where)), template
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, ["scorer_agent", *first["loc"]]))
        raise ConfigError(f"{where}: {key}: {first['msg']}.") from None


def _expand(value: Any, where: str) -> Any:
    def look_up(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise ConfigError(f"{where} uses ${{{found[1]}}}, which is not set.")
        return os.environ[found[1]]

    if isinstance(value, dict):
        return {key: _expand(each, where) for key, each in value.items()}
    if isinstance(value, list):
        return [_expand(each, where) for each in value]
    return re.sub(r"\$\{(\w+)\}", look_up, value) if isinstance(value, str) else value
