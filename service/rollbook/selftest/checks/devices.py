"""That each device computes at all, and sums and patches weights as the CPU does."""

import os
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from rollbook.selftest.bench import Bench
from rollbook.selftest.catalogue import CheckError, Measured, expect, within
from rollbook.selftest.reference import relative_error, worst
from rollbook_core.weights.checksums import bits, checksum, total
from rollbook_core.weights.patches import PatchWriter, fold
from rollbook_core.weights.shards import SHARDS, Shard, write_shards


def multiply(bench: Bench) -> Measured:
    """Without this, a GPU that torch cannot use would only make other checks go untried."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not bench.has_gpu and not is_hidden and any(Path("/dev").glob("nvidia[0-9]*")):
        raise CheckError(
            f"this machine has a GPU, but torch {torch.__version__} cannot use it. "
            "Install a build of torch that suits its driver."
        )
    gpus = range(torch.cuda.device_count() if bench.has_gpu else 0)
    left, right = torch.randn(2, 512, 512, generator=torch.Generator().manual_seed(0))
    exact = (left.double() @ right.double()).float()
    devices = [f"cuda:{number}" for number in gpus] or ["cpu"]
    error = worst([relative_error(left.to(each) @ right.to(each), exact) for each in devices])
    names = [torch.cuda.get_device_name(number) for number in gpus]
    found = ", ".join(f"{names.count(name)} × {name}" for name in dict.fromkeys(names))
    versions = f"torch {torch.__version__}, Transformers {transformers.__version__}"
    what = "a float32 product (is TF32 forced on?)"
    return within(error, 1e-5, what, f"{found or 'no GPU'}; {versions}")


def checksums(bench: Bench) -> Measured:
    """The tensor is larger than the chunks in which this device sums."""
    torch.manual_seed(0)
    masters = torch.randn((1 << (25 if bench.has_gpu else 21)) + 1000, device=bench.device) / 50
    on_cpu = masters.cpu()
    for dtype in (torch.bfloat16, torch.float32):
        expected = total(checksum(part, dtype) for part in on_cpu.split(999_983))
        expect(checksum(masters, dtype) == expected, f"a {dtype} checksum is not the CPU's")
    before, seconds = bench.timed(lambda: checksum(masters, torch.bfloat16))

    folder = bench.folder("patch")
    shards = [Shard("w", masters, Shard.whole("w", masters).place, torch.bfloat16)]
    write_shards(shards, folder, SHARDS, 0, torch.bfloat16)
    [whole], writer = folder.iterdir(), PatchWriter(shards, torch.bfloat16)
    masters += 1e-6 * torch.randn_like(masters)
    expect(checksum(masters, torch.bfloat16) != before, "a step left the checksum as it was")
    writer.write(shards, folder / "patch")
    fold(whole, [folder / "patch"], folder / "patched")
    patched, expected_bits = load_file(folder / "patched")["w"], bits(masters.cpu().bfloat16())
    wrong = int((bits(patched) != expected_bits).sum())
    return within(wrong, 0, "a patch's bits", f"{2 * len(masters) / seconds / 1e9:,.1f} GB/s")
