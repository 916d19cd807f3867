"""What every engine promises. A backend is tested here as soon as it is in the registry."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from rollbook_core.errors import RunError
from rollbook_core.types import Row, Sampling, Span
from tests.support.engines import (
    ENGINES,
    MAX_NEW_TOKENS,
    MAX_PROMPT_TOKENS,
    TOLERANCE,
    assert_matches,
    make_prompt,
    more_tokens,
    reply_of,
    sample_across_updates,
    versions_of,
)
from tests.support.learning import plain_logprobs
from tests.support.models import (
    EOS,
    VOCABULARY,
    load,
    make_tokenizer,
    reference_chosen,
    reference_logprobs,
)

PROMPT = make_prompt(70)  # longer than two of vLLM's cache blocks
PLAIN = Sampling(12)
LONG = Sampling(MAX_NEW_TOKENS)
SETTINGS = {
    "cool": {"temperature": 0.6},
    "hot": {"temperature": 1.3},
    "greedy": {"temperature": 0},
    "top_p": {"top_p": 0.8},
    "top_k": {"top_k": 5},
    "min_p": {"min_p": 0.2},
    "presence": {"presence_penalty": -1.5},
    "frequency": {"frequency_penalty": 0.7},
    "repetition": {"repetition_penalty": 1.4},
    "greedy_penalised": {"temperature": 0, "frequency_penalty": 0.5},
    "all": {
        "temperature": 0.7,
        "top_p": 0.9,
        "top_k": 30,
        "min_p": 0.05,
        "presence_penalty": 0.3,
        "frequency_penalty": -0.2,
        "repetition_penalty": 1.2,
    },
}


@pytest.fixture(scope="module")
def reference(engine_model):
    return load(engine_model)


@pytest.fixture(params=ENGINES)
def name(request):
    return request.param


@pytest.fixture
def driver(drivers, name):
    return drivers(name, "full")


def test_requests_in_one_batch_each_get_the_distribution_that_they_ask_for(driver, reference):
    requests = [
        (make_prompt(5 + 7 * i, i), Sampling(12 + i, top_logprobs=i % 3, **changes))
        for i, changes in enumerate(SETTINGS.values())
    ]
    running = [driver.submit(driver.engine.generate(p, [1, 2**63 - 1], s)) for p, s in requests]
    for (prompt, sampling), future in zip(requests, running, strict=True):
        assert len(future.result()) == 2
        for generation in future.result():
            assert_matches(generation, prompt, sampling, {0: reference})
            [span] = generation.row.spans
            assert (0 if span.top_ids is None else span.top_ids.shape[1]) == sampling.top_logprobs


def test_greedy_takes_the_likeliest_token_whatever_the_seed(driver, reference):
    greedy = replace(PLAIN, temperature=0)
    for generation in driver.generate(PROMPT, [1, 2], greedy):
        lines = reference_logprobs(reference, generation.row.tokens, len(PROMPT), greedy)
        assert reply_of(generation) == lines.argmax(-1).tolist()


def test_the_models_generation_config_and_eos_have_no_effect(driver, reference):
    generations = driver.generate(PROMPT, range(48), Sampling(40))
    assert {(g.ending, len(reply_of(g))) for g in generations} == {("length", 40)}
    assert any(EOS in reply_of(generation)[:-1] for generation in generations)
    assert_matches(generations[0], PROMPT, Sampling(40), {0: reference})


def test_a_stop_token_ends_the_reply_and_stays_in_it(driver, reference):
    sampling = Sampling(8, stop_token_ids=tuple(range(200, 230)))
    generations = driver.generate(PROMPT, range(16), sampling)
    assert {generation.ending for generation in generations} == {"stop", "length"}
    for generation in generations:
        *before, last = reply_of(generation)
        assert not set(before) & set(sampling.stop_token_ids)
        assert (generation.ending == "stop") == (last in sampling.stop_token_ids)
        assert generation.ending == "stop" or len(before) == 7
        assert_matches(generation, PROMPT, sampling, {0: reference})


def test_a_stop_token_that_uses_up_the_budget_is_a_stop(driver):
    sampling = Sampling(1, stop_token_ids=tuple(range(VOCABULARY)))
    [generation] = driver.generate(PROMPT, [1], sampling)
    assert (generation.ending, len(reply_of(generation))) == ("stop", 1)


@pytest.mark.parametrize("top_k", [0, 3])
@torch.no_grad()
def test_top_logprobs_are_the_best_tokens_in_order(driver, reference, top_k):
    sampling = Sampling(12, temperature=0.6, top_k=top_k, top_logprobs=5)
    for generation in driver.generate(PROMPT, [1, 2, 3], sampling):
        [span] = generation.row.spans
        best = reference_logprobs(reference, generation.row.tokens, len(PROMPT), sampling).topk(5)
        assert span.top_ids.shape == (12, 5)
        assert (span.top_ids.dtype, span.top_logprobs.dtype) == (np.int32, np.float32)
        np.testing.assert_allclose(span.top_logprobs, best.values, atol=TOLERANCE)
        kept = best.values.isfinite().numpy()
        assert (span.top_ids[kept] == best.indices.numpy()[kept]).all()


def test_a_seed_gives_the_same_tokens_whatever_else_is_in_the_batch(driver):
    [alone] = driver.generate(PROMPT, [7], PLAIN)
    other = driver.submit(driver.engine.generate(make_prompt(9, 1), [7, 8], Sampling(60)))
    in_company = driver.generate(PROMPT, [5, 7, 6, 7], PLAIN)
    other.result()
    assert reply_of(in_company[1]) == reply_of(in_company[3]) == reply_of(alone)


def test_seeds_that_differ_in_any_bit_give_different_replies(driver):
    seeds = [0, 1, 1 + 2**32, 1 + 2**62, 2**63 - 1]
    assert len({tuple(reply_of(g)) for g in driver.generate(PROMPT, seeds, PLAIN)}) == len(seeds)


@torch.no_grad()
def test_tokens_are_drawn_as_often_as_their_logprobs_say(driver, reference):
    prompt, sampling, draws = PROMPT[:4], Sampling(1, temperature=0.4, top_k=8), 1000
    tokens = [reply_of(g)[0] for g in driver.generate(prompt, range(draws), sampling)]
    counts = np.bincount(tokens, minlength=VOCABULARY)
    expected = draws * reference_logprobs(reference, [*prompt, 0], 4, sampling)[0].exp().numpy()
    kept = expected > 0
    assert counts[~kept].sum() == 0
    # Chi-squared with 7 degrees of freedom exceeds 29.9 once in 10,000 times.
    assert ((counts[kept] - expected[kept]) ** 2 / expected[kept]).sum() < 29.9


def test_a_prompt_is_not_tokenised_again(driver, reference):
    tokenizer = make_tokenizer()
    prompt = np.array(tokenizer.convert_tokens_to_ids(["he", "llo"]), np.int32)
    assert len(tokenizer.encode(tokenizer.decode(prompt), add_special_tokens=False)) == 1
    [generation] = driver.generate(prompt, [1], PLAIN)
    assert_matches(generation, prompt, PLAIN, {0: reference})


@pytest.mark.parametrize("length", [2, len(PROMPT), MAX_PROMPT_TOKENS + LONG.max_new_tokens])
@torch.no_grad()
def test_score_gives_plain_logprobs_even_of_a_cached_prompt(driver, reference, length):
    tokens = make_prompt(length)
    driver.generate(tokens[:MAX_PROMPT_TOKENS], [1], Sampling(1, temperature=0.5))
    scores = driver.score(tokens)
    assert scores.dtype == np.float32
    expected = reference_chosen(reference, tokens, 1, PLAIN)
    np.testing.assert_allclose(scores, expected, atol=TOLERANCE)


@pytest.mark.parametrize("top_k", [0, 4])
@torch.no_grad()
def test_rows_from_elsewhere_are_scored_at_their_sampled_tokens(driver, reference, top_k):
    def row(seed, *turns):
        spans = tuple(Span(len(PROMPT) + at, 0, np.zeros(n, np.float32)) for at, n in turns)
        return Row(np.append(PROMPT, make_prompt(sum(turns[-1]), seed)), spans)

    rows = [row(1, (0, 1)), row(2, (0, 5), (9, 3)), row(2, (0, 5), (9, 3)), row(3, (0, 290))]
    found = driver.run(driver.engine.score_rows(rows, (), top_k))
    for each, scores in zip(rows, found, strict=True):
        lines = plain_logprobs(reference, each).numpy()
        chosen = lines[range(len(lines)), each.tokens[each.sampled_positions]]
        np.testing.assert_allclose(scores.logprobs, chosen, atol=TOLERANCE)
        for top in (scores.top_logprobs, np.take_along_axis(lines, scores.top_ids, 1)):
            np.testing.assert_allclose(top, -np.sort(-lines)[:, :top_k], atol=TOLERANCE)


def test_every_sampled_token_is_counted(driver):
    before = driver.engine.sampled_tokens
    generations = driver.generate(PROMPT, [1, 1, 2, 3], Sampling(9, stop_token_ids=(*range(40),)))
    assert driver.engine.sampled_tokens - before == sum(g.row.sampled_tokens for g in generations)


@torch.no_grad()
def test_after_each_update_the_same_prompt_gives_a_fresh_models_logprobs(
    drivers, name, kind, models, publish
):
    driver = drivers(name, kind)

    def check(version, model):
        for generation in driver.generate(PROMPT, [1, 2], PLAIN):
            assert versions_of(generation) == [version]
            assert_matches(generation, PROMPT, PLAIN, {version: model})
        expected = reference_chosen(model, PROMPT, 1, PLAIN)
        np.testing.assert_allclose(driver.score(PROMPT), expected, atol=TOLERANCE)

    check(0, models[0])
    for version in (1, 2):
        driver.run(publish(driver.engine, version))
        check(version, models[version])
    driver.update(9, None)
    check(9, models[0])


def test_updates_in_flight_label_each_token_with_the_version_that_drew_it(
    drivers, name, kind, models, publish
):
    # An engine in a process of its own goes on sampling while the test prepares an update.
    budget = 60 if name == "transformers" else MAX_NEW_TOKENS
    sampling = Sampling(budget, top_logprobs=2, repetition_penalty=1.3)
    if kind == "full":  # with these, a rollout may instead finish on the adapter that it began with
        sampling = replace(sampling, presence_penalty=0.5, frequency_penalty=0.3)

    generations = sample_across_updates(drivers(name, kind), publish, PROMPT, sampling)
    for generation in generations:
        assert (generation.ending, generation.row.sampled_tokens) == ("length", budget)
        assert versions_of(generation) == sorted(set(versions_of(generation)))
        assert all(len(span.top_ids) == len(span.logprobs) for span in generation.row.spans)
        assert_matches(generation, PROMPT, sampling, models)
    assert versions_of(generations[0])[0] == 0
    assert len(versions_of(generations[0])) >= 3


@torch.no_grad()
def test_a_version_can_be_scored_while_requests_run(drivers, name, kind, models, publish):
    driver = drivers(name, kind)
    driver.run(publish(driver.engine, 1))
    running = driver.submit(driver.engine.generate(PROMPT, [1, 2, 3], LONG))
    driver.run(more_tokens(driver.engine, 3))
    scores = driver.score(tokens := make_prompt(24, 1))
    running.cancel()
    np.testing.assert_allclose(
        scores, reference_chosen(models[1], tokens, 1, PLAIN), atol=TOLERANCE
    )


def test_an_engine_wakes_with_its_version_and_takes_the_next(drivers, name, kind, models, publish):
    driver = drivers(name, kind)
    for version in (1, 2):
        driver.run(publish(driver.engine, version))
        driver.generate(PROMPT, [1], PLAIN)
        sampled = driver.engine.sampled_tokens
        driver.run(driver.engine.sleep())
        driver.run(driver.engine.wake())
        assert driver.engine.sampled_tokens == sampled
        [generation] = driver.generate(PROMPT, [1], PLAIN)
        assert_matches(generation, PROMPT, PLAIN, {version: models[version]})


def test_cancelling_frees_the_rows_and_spares_other_requests(driver, reference):
    async def scenario(engine):
        doomed = asyncio.create_task(engine.generate(PROMPT, range(4), LONG))
        spared = asyncio.create_task(engine.generate(PROMPT, [9], Sampling(30)))
        await more_tokens(engine, 10)
        doomed.cancel()
        with pytest.raises(asyncio.CancelledError):
            await doomed
        return await spared

    [spared] = driver.run(scenario(driver.engine))
    assert_matches(spared, PROMPT, Sampling(30), {0: reference})
    before = driver.engine.sampled_tokens
    driver.generate(PROMPT, [1], PLAIN)
    assert driver.engine.sampled_tokens - before == PLAIN.max_new_tokens


def test_closing_fails_unfinished_requests(drivers, name, kind):
    """It comes last, as it ends the shared engines."""
    driver = drivers(name, kind, shared=False)
    unfinished = driver.submit(driver.engine.generate(PROMPT, [1], LONG))
    driver.run(more_tokens(driver.engine, 1))
    driver.run(driver.engine.close())
    with pytest.raises(RunError, match="was closed"):
        unfinished.result(timeout=60)
    driver.close()
