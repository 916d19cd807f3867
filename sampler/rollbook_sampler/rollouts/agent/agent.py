"""What all of a process's episodes share: the chat format, the tools and the summariser."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.models.vision.preparer import Preparer
from rollbook_sampler.environments.base import EnvironmentKind
from rollbook_sampler.rollouts.agent.chat import Chat
from rollbook_sampler.rollouts.agent.environment import environment_kind
from rollbook_sampler.settings import SamplerSettings
from rollbook_sampler.tools.browse import BrowseAgent, read_browse_agent
from rollbook_sampler.tools.toolbox import Toolbox, open_toolbox

_DEFAULT_MARGIN = 1024


@dataclass(frozen=True)
class Agent:
    settings: SamplerSettings
    chat: Chat
    toolbox: Toolbox
    environment: EnvironmentKind | None
    browser: BrowseAgent | None
    preparer: Preparer | None  # if the model can be shown a tool's images

    @property
    def context_limit(self) -> int | None:
        """The longest prompt of any turn."""
        limits = [self.settings.max_prompt_tokens]
        if context_length := self.chat.tokenizer.context_length:
            limits.append(context_length - 1)  # a reply needs room for one token
        return min(filter(None, limits), default=None)

    def is_full(self, tokens: int) -> bool:
        """Whether a context of this length leaves too little room for another turn."""
        if (limit := self.context_limit) is None:
            return False
        if (margin := self.settings.context_margin) is None:
            margin = min(_DEFAULT_MARGIN, limit // 4)
        return tokens > limit - margin


@asynccontextmanager
async def open_agent(
    settings: SamplerSettings, tokenizer: Tokenizer, preparer: Preparer | None = None
) -> AsyncIterator[Agent]:
    chat = Chat(tokenizer, settings.tool_call_parser)
    environment, path = environment_kind(settings), settings.agent_config_path
    browser = BrowseAgent(read_browse_agent(path), tokenizer) if path else None
    async with AsyncExitStack() as stack:
        if environment:
            stack.push_async_callback(environment.close)
        opening = open_toolbox(settings, has_environment=bool(environment))
        toolbox = await stack.enter_async_context(opening)
        if browser:
            await stack.enter_async_context(browser)
        yield Agent(settings, chat, toolbox, environment, browser, preparer)
