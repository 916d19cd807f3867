from rollbook_core import cpu_sharing


def test_busy_workers_split_the_cores_and_an_idle_one_gives_its_share_back(tmp_path):
    first, second = (
        cpu_sharing._BusyFlags(tmp_path / "board", slot, 3, cores=8) for slot in (0, 1)
    )
    first.flag(60)
    assert first.share() == 8
    second.flag(60)
    assert (first.share(), second.share()) == (4, 4)
    second.flag(-1)
    assert first.share() == 8
