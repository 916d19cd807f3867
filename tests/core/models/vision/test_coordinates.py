"""References in an image of 200 by 400, which the model sees at 100 by 100."""

import json

import pytest

from rollbook_core.data.rows import BadRowError
from rollbook_core.models.vision.coordinates import has_coordinates, in_frame
from rollbook_core.types import MediaItem, Task

PICTURE = MediaItem("", (100, 100), (200, 400), 0)
BOX, MOVED = [21, 40, 100, 400], [10.5, 10, 50, 100]


def moved(answer, frame="resized", **columns):
    assert has_coordinates(answer)
    return in_frame(Task("1", "Where?", answer, columns), PICTURE, frame)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (BOX, MOVED),
        (str(BOX), MOVED),
        (list(map(str, BOX)), MOVED),
        ([BOX] * 4, [MOVED] * 4),
        ({"bbox": BOX, "x": "51", "y": 101}, {"bbox": MOVED, "x": 26, "y": 25}),
        ([{"bbox_2d": BOX, "label": "cat"}], [{"bbox_2d": MOVED, "label": "cat"}]),
        ({"point_2d": [100, 100]}, {"point_2d": [50, 25]}),
        (f"<answer>{json.dumps({'bbox': BOX})}</answer>", {"bbox": MOVED}),
        (f"```json\n{json.dumps({'bbox': BOX})}\n```", {"bbox": MOVED}),
    ],
)
def test_references_move_to_the_models_frame(answer, expected):
    task = moved(answer)
    assert (task.answer, task.columns["unscaled_answer"]) == (expected, answer)


def test_other_answers_have_no_coordinates():
    others = ["cat", 4, [1.5, 2.5], list("abcd"), {"action_type": "wait"}, None, []]
    assert not any(map(has_coordinates, others))


def test_a_mixtures_row_may_state_the_size_that_it_was_labelled_at():
    assert moved(BOX, "thousandths").answer == [105, 100, 500, 1000]
    stated = moved(BOX, "thousandths", bbox_type="xyxy_norm", width=100, height=800)
    assert stated.answer == [210, 50, 1000, 500]


def test_a_box_outside_its_image_is_refused():
    with pytest.raises(BadRowError, match=r"outside the image.* in 200 by 400"):
        moved([0, 0, 900, 300])


def test_an_answer_is_imitated_in_its_own_form_with_whole_numbers():
    assert moved(str(BOX)).reply == "[10, 10, 50, 100]"
    assert moved('<answer>{"x":9,"y":8}</answer>').reply == '<answer>{"x": 4, "y": 2}</answer>'
    assert moved(str(BOX), reference_completion="as written").reply == "as written"
