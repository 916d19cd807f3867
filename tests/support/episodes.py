"""Playing episodes in tests, with a real engine or with replies written in advance."""

import asyncio
from contextlib import asynccontextmanager

import numpy as np
import torch

from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.types import Row, Span, Task
from rollbook_sampler.engines import Generation
from rollbook_sampler.rollouts.agent.agent import open_agent
from rollbook_sampler.rollouts.agent.rollouts import AgentRollouts
from rollbook_sampler.rollouts.prompting import Prompting
from rollbook_sampler.settings import SamplerSettings
from rollbook_storage.queues.sampling import Assignment
from tests.support.models import EOS, load, make_tokenizer

BYTES = make_tokenizer()
# Like Qwen3's: it lists tools, writes calls, groups results, and drops earlier reasoning.
TOOL_TEMPLATE = (
    "{% if tools %}<|start|>system\n<tools>{{ tools | tojson }}</tools><|end|>\n{% endif %}"
    "{% for m in messages %}{% if m.role == 'tool' %}"
    "{% if loop.first or loop.previtem.role != 'tool' %}<|start|>user{% endif %}"
    "{{ '\n<tool_response>' + m.content + '</tool_response>' }}"
    "{% if loop.last or loop.nextitem.role != 'tool' %}<|end|>\n{% endif %}"
    "{% else %}<|start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls or [] %}"
    "{{ '<tool_call>\n' + c.function | tojson + '\n</tool_call>' }}{% endfor %}"
    "<|end|>\n{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def ids(text):
    return BYTES.encode(text, add_special_tokens=False)


def text_of(tokens):
    return BYTES.decode(list(tokens))


def call(name, **arguments):
    return f"[{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})]"


class Scripted:
    """An engine that gives these replies in turn, and then the last for ever.

    A reply is text, which is followed by EOS; exact ids; or an exception to raise.
    """

    def __init__(self, *replies):
        self._replies, self.prompts, self.seeds = replies, [], []

    async def generate(self, prompt, seeds, sampling, pictures):
        reply = self._replies[min(len(self.prompts), len(self._replies) - 1)]
        self.prompts.append(prompt.tolist())
        self.seeds += seeds
        if isinstance(reply, Exception):
            raise reply
        whole = [*ids(reply), EOS] if isinstance(reply, str) else reply
        tokens = whole[: sampling.max_new_tokens]
        span = Span(len(prompt), 0, np.full(len(tokens), -1, np.float32))
        row = Row(np.array([*prompt, *tokens], np.int32), (span,))
        return [Generation(row, "stop" if tokens[-1] in sampling.stop_token_ids else "length")]

    async def reply(self, prompt, seed, sampling, pictures, grammar=None, on_token=None):
        [made] = await self.generate(prompt, [seed], sampling, pictures)
        for token in made.row.tokens[len(prompt) :].tolist() if on_token else ():
            on_token(token)
        return made


@asynccontextmanager
async def player(model, **settings):
    """Yield a function that plays a group of a task on an engine."""
    sampler, tokenizer = SamplerSettings(**settings), Tokenizer(model)
    async with open_agent(sampler, tokenizer) as agent:
        rollouts = AgentRollouts(Prompting(tokenizer, sampler), agent)

        async def play(engine, prompt="Go", size=1, **columns):
            work = Assignment(None, "train", Task("1", prompt, None, columns), 0, 0, range(size))
            return await rollouts.sample(work, engine)

        play.agent = agent
        yield play


def play_once(model, engine, prompt="Go", columns=None, **settings):
    async def scenario():
        async with player(model, **settings) as play:
            return (await play(engine, prompt, **columns or {}))[0]

    return asyncio.run(scenario())


def teach(base, folder, lessons):
    """Save a copy of a tiny model that gives each lesson's reply to its prompt, id for id."""
    model = load(base)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    with torch.enable_grad():
        for _ in range(600):
            losses = []
            for prompt, reply in lessons:
                tokens = torch.tensor([[*prompt, *reply]])
                logits = model(input_ids=tokens[:, :-1], logits_to_keep=len(reply)).logits[0]
                chosen = tokens[0, len(prompt) :]
                losses.append(torch.nn.functional.cross_entropy(logits, chosen, reduction="none"))
            if (loss := torch.cat(losses)).max() < 0.2:
                model.save_pretrained(folder)
                make_tokenizer().save_pretrained(folder)
                return folder
            optimizer.zero_grad()
            loss.mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
    raise AssertionError("the model did not learn its lessons")
