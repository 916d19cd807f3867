from collections import defaultdict

from rollbook_core.data.builtin.arithmetic import arithmetic_tasks
from rollbook_core.models.vision.sources import sources_of
from rollbook_core.models.vision.videos import ClipPlan, read_clip

SPANS = [[0, 2], [2, 4], [4, 6], [6, 8]]


def test_the_generated_arithmetic_is_right_and_held_out():
    train, held_out = (list(arithmetic_tasks(split)) for split in ("train", "eval"))
    assert len({task.prompt for task in train + held_out}) == len(train) + len(held_out)
    for task in train + held_out:
        assert eval(task.prompt.removeprefix("What is ").rstrip("?")) == int(task.answer)


def test_only_its_video_tells_when_a_drawn_shape_appears(read, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    plan, shapes = ClipPlan(2, 4, lambda size, frames: size), set()
    for split in ("train", "eval"):
        answers = defaultdict(list)
        for task in read("builtin:time_r1", split, eval="builtin:time_r1"):
            if task.columns["task_type"] == "tg":
                [source] = sources_of(task)
                with source.open() as file:
                    clip = read_clip(file, source.start, source.end, plan)
                [shown] = (clip.frames < 255).any((1, 2, 3)).nonzero()[0]
                assert task.answer == [clip.times[shown], clip.times[shown] + 2]
                answers[task.prompt].append(task.answer)
                shapes.add(clip.frames[shown].tobytes())
        assert list(answers.values()) == [SPANS] * 12
    assert len(shapes) == 24  # none is in both splits, and each is the same in its four videos
    warm_start = read("builtin:time_r1_format")
    assert len({source.reference for task in warm_start for source in sources_of(task)}) == 1
    assert [task.answer for task in warm_start] == [*SPANS, *"ABCD"]
