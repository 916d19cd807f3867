"""What every registered transport must do, and what the chains of patches do besides."""

from pathlib import Path
from tempfile import mkdtemp

import pytest
import torch

from rollbook_core.errors import BadBlobError
from rollbook_core.weights.checksums import bits
from rollbook_core.weights.patches import Changes
from rollbook_core.weights.shards import Place, Shard, ShardFiles
from rollbook_storage.blobs import Blobs, open_backend
from rollbook_storage.weights import patch_chains, registry
from rollbook_storage.weights.patch_chains import PatchChains
from rollbook_storage.weights.transport import Held, Outgoing
from tests.support.weights import assert_same_bits, read_tensors

DTYPE = torch.bfloat16
SHAPES = {"rows": (301, 200), "columns": (100, 3, 90), "flat": (70, 110), "buffer": (5,), "one": ()}
# By rank, as FSDP, tensor parallelism and ZeRO would cut them.
BOXES = [
    {"rows": ([0, 0], [151, 200]), "columns": ([0, 0, 0], [100, 3, 40]), "flat": ([0], [1234])},
    {"rows": ([151, 0], [150, 200]), "columns": ([0, 0, 40], [30, 3, 50]), "one": ([], [])},
    {"columns": ([30, 0, 40], [70, 3, 50]), "flat": ([1234], [6466]), "buffer": ([0], [5])},
]


class Learner:
    """Three ranks, whose steps give any bits at all to a share of the numbers."""

    def __init__(self, kind, tmp_path):
        self.blobs, self._root = Blobs(open_backend(str(tmp_path / "blobs")), "run"), tmp_path
        self._ranks, self._random = [kind(self.blobs) for _ in BOXES], torch.Generator()
        dtypes = dict.fromkeys(SHAPES, DTYPE) | {"buffer": torch.float32}
        self.tensors = {name: torch.zeros(SHAPES[name], dtype=dtypes[name]) for name in SHAPES}
        self.size = sum(each.nbytes for each in self.tensors.values())

    def step(self, share):
        for values in map(bits, self.tensors.values()):
            chosen = torch.rand(values.shape, generator=self._random) < share
            new = torch.randint(-(2**15), 2**15, values.shape, generator=self._random)
            values.copy_(torch.where(chosen, new, values))
        parts = [self._outgoing(rank) for rank in range(len(BOXES))]
        reports = [rank.read(part) for rank, part in zip(self._ranks, parts, strict=True)]
        kept = {name: values.clone() for name, values in self.tensors.items()}
        for values in self.tensors.values():  # as the next update may come before the upload
            values.zero_()
        sent = [rank.send(part, reports) for rank, part in zip(self._ranks, parts, strict=True)]
        self.tensors, self.uploaded = kept, sum(each.uploaded_bytes for each in sent)
        manifest = {name: digest for each in sent for name, digest in each.manifest.items()}
        self.blobs.delete(self.blobs.digests() - set(manifest.values()))  # as clean-up does
        return manifest

    def folder(self):
        return Path(mkdtemp(dir=self._root))

    def _outgoing(self, rank):
        folder = self.folder()
        if rank == 0:
            (folder / "config.json").write_text("{}")
        places = {name: Place(SHAPES[name], *box) for name, box in BOXES[rank].items()}
        shards = [
            Shard(name, place.within(self.tensors[name]), place, self.tensors[name].dtype)
            for name, place in places.items()
        ]
        return Outgoing(rank, folder, shards, DTYPE)


class Receiver:
    def __init__(self, learner, *, takes_patches):
        self._learner, self._takes_patches, self._held = learner, takes_patches, None
        self.patches = 0

    def follow(self, manifest):
        folder = self._learner.folder()
        if registry.receive(self._learner.blobs, manifest, folder, self._held):
            self.patches += 1
            for change in Changes(folder):
                self.tensors[change.name].put_(change.positions, change.values)
            expected = Changes(folder).checksums()
        else:
            assert (folder / "config.json").read_text() == "{}"
            self.tensors = {name: values.clone() for name, values in read_tensors(folder).items()}
            expected = ShardFiles(folder).checksums(DTYPE)
        self._held = Held(manifest, None if self._takes_patches else folder)
        assert_same_bits(self.tensors, self._learner.tensors)
        assert expected.by_name.keys() == SHAPES.keys()
        assert expected.differing(self.tensors) == []


@pytest.mark.parametrize("kind", registry.TRANSPORTS)
def test_versions_arrive_bit_for_bit_from_the_manifests_blobs_alone(kind, tmp_path):
    learner = Learner(kind, tmp_path)
    every, some = Receiver(learner, takes_patches=True), Receiver(learner, takes_patches=True)
    whole = Receiver(learner, takes_patches=False)
    for number, share in enumerate([1, 0.01, 0.02, 0, 0.2, 0.01, 1, 0.3, 0.001, 0.5, 0.5, 0.01]):
        manifest = learner.step(share)
        late = Receiver(learner, takes_patches=True)
        for receiver in (every, whole, late, *[some] * (number % 4 == 0)):
            receiver.follow(manifest)
    assert whole.patches == 0
    assert kind(learner.blobs).recognises(manifest)

    learner.blobs.delete({manifest[min(manifest)]})
    with pytest.raises(BadBlobError):
        registry.receive(learner.blobs, manifest, learner.folder())


def test_a_chain_goes_on_while_it_is_smaller_than_a_whole_version(tmp_path, monkeypatch):
    monkeypatch.setattr(patch_chains, "LONGEST_CHAIN", 4)
    learner, shares = Learner(PatchChains, tmp_path), []
    for changed in [1, 0.01, 0.5, 0.5, 0.01, 1, *[0.01] * 6]:
        learner.step(changed)
        shares.append(learner.uploaded / learner.size)
    assert [number for number, share in enumerate(shares) if share >= 1] == [0, 3, 5, 10]
    assert shares[1] < 0.03


def test_a_sampler_that_holds_a_later_or_an_abandoned_link_gets_the_version_whole(tmp_path):
    learner = Learner(PatchChains, tmp_path)
    learner.step(1)
    earlier = learner.step(0.01)
    tensors = {name: values.clone() for name, values in learner.tensors.items()}
    later = learner.step(0.01)
    for held in (later, earlier | {max(earlier, key=lambda name: "patch" in name): "another"}):
        out = learner.folder()
        assert not registry.receive(learner.blobs, earlier, out, Held(held, None))
        assert_same_bits(read_tensors(out), tensors)
