"""The browse agent: a second model that summarises long pages, and an episode's history."""

from rollbook_sampler.tools.browse.agent import BrowseAgent, SummaryError
from rollbook_sampler.tools.browse.settings import BrowseSettings, read_browse_agent

__all__ = ["BrowseAgent", "BrowseSettings", "SummaryError", "read_browse_agent"]
