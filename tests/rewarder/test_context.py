"""A judge is shown the whole task, or gives no score."""

import base64
import io
from dataclasses import asdict, replace

import numpy as np
from PIL import Image

from rollbook_core.models.vision.images import to_png
from rollbook_core.types import Episode, MediaItem, Turn
from rollbook_rewarder.reward import Request
from tests.rewarder.support import (
    embedded_only,
    prompt_field,
    rewards,
    sampled_run,
    score_all,
    scorer_of,
    task_of,
    trajectory,
)


def reds(body):
    """Return the red of each image in a request."""
    content = body["messages"][0]["content"]
    urls = [p["image_url"]["url"] for p in content if isinstance(p, dict) and "image_url" in p]
    images = (Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls)
    return [image.getpixel((0, 0))[0] for image in images]


def test_a_judge_sees_image_files_and_never_takes_one_for_another(judge, tmp_path):
    judge.script = lambda body: f"score: {sum(reds(body)) / 100}"
    for red in (10, 20):
        Image.new("RGB", (4, 4), (red, 0, 0)).save(tmp_path / f"{red}.bmp")
    with scorer_of("llm", judge=judge.settings()) as scorer:
        for red in (10, 20):
            paths = [str(tmp_path / f"{red}.bmp")]
            assert rewards(scorer, ["a"], "b", image_paths=paths) == [red / 100]
        unshown = [
            Request(task_of("b", image_paths=[str(tmp_path / "absent.png")]), ["a"]),
            Request(task_of("b", video_paths=["clip.mp4"]), ["a"]),
            Request(task_of("b", image_paths=paths), ["a"], may_read_files=False),
            Request(task_of("b", image=paths[0]), ["a"], may_read_files=False),
            Request(task_of("b", [{"role": "user", "content": [{"type": "input_audio"}]}]), ["a"]),
        ]
        for request in unshown:
            assert "cannot be shown" in scorer.score(request)[0].scores[0].error
    assert len(judge.requests) == 2
    with scorer_of("llm", judge=judge.settings(show_pictures=False)) as scorer:
        assert rewards(scorer, ["a"], "b", image_paths=paths) == [0]


@embedded_only
def test_in_a_run_a_judge_sees_the_stored_frames_and_the_system_prompt(judge, store):
    judge.says("score: 1")
    frames = np.stack([np.full((4, 4, 3), red, np.uint8) for red in (1, 2)])
    run = store.ensure_run("test")
    clip = MediaItem(run.media.put(to_png(frames)), (4, 4), (4, 4), 9, (0.0, 0.5))
    run = sampled_run(
        store, [(task_of("b", video_paths=["gone"], shown_media=[asdict(clip)]), ["a"])]
    )
    score_all(run, "llm", system_prompt="Count frames.", judge=judge.settings())
    [body] = judge.requests
    assert reds(body) == [1, 2]
    assert "system: Count frames." in body["messages"][0]["content"][-1]["text"]


def test_a_judge_sees_what_the_environment_asked_before_the_last_reply(judge):
    judge.says("score: 1")
    turns = Turn("Ready.", observation="Name a pet."), Turn("Cat.", observation="Bye.")
    played = replace(trajectory("Cat."), ending="done", episode=Episode(turns, opening="A quiz."))
    with scorer_of("llm", judge=judge.settings()) as scorer:
        scorer.score(Request(task_of("cat"), ["Cat."], episodes=[played]))
    expected = "user: Why?\n\nA quiz.\n\nassistant: Ready.\n\nuser: Name a pet."
    assert prompt_field(judge.requests[0], "Question") == expected


def test_each_episode_is_judged_on_its_own_opening(judge):
    judge.script = lambda body: f"score: {prompt_field(body, 'Question')[-3:]}"
    episodes = [
        replace(trajectory("a"), ending="done", episode=Episode((Turn("a"),), opening=opening))
        for opening in ("Say 0.2", "Say 0.7")
    ]
    request = Request(task_of("b"), ["a", "a"], episodes=episodes)
    with scorer_of("llm", judge=judge.settings()) as scorer:
        assert [verdict.reward for verdict in scorer.score(request)] == [0.2, 0.7]
    with scorer_of("pairwise", judge=judge.settings()) as scorer:
        assert "opened differently" in scorer.score(request)[0].scores[0].error


def test_a_judge_sees_the_documents_and_tools_that_the_policy_saw(judge):
    judge.says("score: 1")
    beside = {
        "chat_template_kwargs": {"documents": [{"text": "At nine."}]},
        "tools": [{"name": "f"}],
    }
    with scorer_of("llm", judge=judge.settings()) as scorer:
        rewards(scorer, ["a"], "b", **beside)
    expected = 'Documents: [{"text": "At nine."}]\n\nTools: [{"name": "f"}]\n\nWhy?'
    assert prompt_field(judge.requests[0], "Question") == expected


def test_a_row_that_lost_its_question_is_not_judged(judge):
    judge.says("score: 1")
    with scorer_of("llm", judge=judge.settings()) as scorer:
        for task, error in [
            (task_of("Lima", "", user_request="Capital of Peru?"), "`user_request`"),
            (task_of("cat", "What is in <image>?"), "there is no image"),
        ]:
            assert error in scorer.score(Request(task, ["a"]))[0].scores[0].error
        assert rewards(scorer, ["a"], "b", "") == [1]  # it never had one


def test_a_prefill_is_added_only_to_completions_from_outside_a_run(judge):
    judge.says("score: 1")
    prompt = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "At "}]
    with scorer_of("llm", judge=judge.settings()) as scorer:
        for is_from_a_run in (False, True):
            scorer.score(Request(task_of("noon", prompt), ["noon"], is_from_a_run=is_from_a_run))
    assert ["At noon" in str(body) for body in judge.requests] == [True, False]
