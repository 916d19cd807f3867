from rollbook_core.data.builtin.arithmetic import arithmetic_tasks


def test_the_generated_arithmetic_is_right_and_held_out():
    train, held_out = (list(arithmetic_tasks(split)) for split in ("train", "eval"))
    assert len({task.prompt for task in train + held_out}) == len(train) + len(held_out)
    for task in train + held_out:
        assert eval(task.prompt.removeprefix("What is ").rstrip("?")) == int(task.answer)
