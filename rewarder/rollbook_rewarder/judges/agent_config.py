"""The `scorer_agent` of an agent config file."""

from rollbook_core.errors import ConfigError
from rollbook_core.net.chat_api.agent_config import agent_settings, read_agent
from rollbook_rewarder.settings import JudgeSettings


def read_scorer_agent(path: str) -> tuple[JudgeSettings, str | None]:
    """Return the judge and its prompt template."""
    where = f"rewarder.agent_config_path: {path}"
    agent = read_agent(path, "scorer_agent", where)
    if not isinstance(template := agent.pop("judge_prompt_template", None), str | None):
        raise ConfigError(f"{where}: scorer_agent.judge_prompt_template must be text.")
    return agent_settings(JudgeSettings, agent, "scorer_agent", where), template
