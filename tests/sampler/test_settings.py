"""A key of the `sampler` section is accepted only where something reads it."""

import pytest
from pydantic import ValidationError

from rollbook_sampler.settings import SamplerSettings

TOOLS, ENVIRONMENT = {"tools": ["a:b"]}, {"environment": "a:B"}
EXTERNAL, TURNS = {"outside_agents": True}, {"max_turns": 2}


@pytest.mark.parametrize(
    ("option", "idle_with", "read_with", "unless"),
    [
        ({"tool_timeout": 1}, TURNS, ENVIRONMENT, "mcp_servers, mcp_manager_url, tools or an env"),
        ({"context_margin": 9}, {}, TURNS, "there are tools or an environment, or max_turns"),
        ({"context_margin": 9}, EXTERNAL, TOOLS, "outside_agents is false"),
        ({"episode_timeout": 9}, TOOLS, EXTERNAL, "outside_agents is true"),
        ({"tool_call_parser": "qwen"}, TURNS, EXTERNAL, "there are tools"),
        ({"agent_config_path": "a"}, TURNS, TOOLS, "there are tools or new_context"),
    ],
)
def test_an_idle_key_is_refused_with_what_it_needs(option, idle_with, read_with, unless):
    [key] = option
    assert SamplerSettings(**option, **read_with).changed(option) == [key]
    with pytest.raises(ValidationError, match=f"{key} has no effect unless {unless}"):
        SamplerSettings(**option, **idle_with)
