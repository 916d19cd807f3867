"""What every registered transport must do. A new one is tested here by being registered."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from rollbook_core.errors import BadBlobError
from rollbook_storage.weights import transport


def write(folder, rank, version):
    """Each version changes a few of a rank's numbers."""
    weights = np.random.default_rng(rank).random(1000, np.float32)
    weights[:version] = version
    (folder / "more").mkdir(parents=True)
    save_file({"weight": weights}, folder / f"model-{rank}.safetensors")
    (folder / "more" / f"{rank}.json").write_text("{}")
    return contents(folder)


def contents(folder):
    return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


@pytest.mark.parametrize("kind", transport.TRANSPORTS)
def test_the_ranks_files_arrive_bit_for_bit_from_the_manifests_blobs_alone(kind, store, tmp_path):
    blobs = store.ensure_run("run").blobs
    ranks, stored = [kind(blobs), kind(blobs)], set()
    for version in (1, 2, 3):
        manifest, sent = {}, {}
        for number, rank in enumerate(ranks):
            sent |= write(folder := tmp_path / f"sent-{version}-{number}", number, version)
            manifest |= rank.send(folder)
        blobs.delete(stored - set(manifest.values()))  # as clean-up does
        stored = set(manifest.values())

        transport.receive(blobs, manifest, tmp_path / f"received-{version}")

        assert kind(blobs).recognises(manifest)
        assert contents(tmp_path / f"received-{version}") == sent

    blobs.delete({manifest[min(manifest)]})
    with pytest.raises(BadBlobError):
        transport.receive(blobs, manifest, tmp_path / "incomplete")
