"""What checking a folder adds to `effort.load`, with the files in the page cache.

python benchmarks/loading.py [--model SOURCE] [--rounds 7] [--formats planes q8 fp16]
"""

import argparse
import gc
import time

import common
import mlx.core as mx

import effort
from effort.convert import convert
from effort.io import files

CASES = {"planes": (None, 2), "q8": (None, 4), "fp16": (None, 8)}  # the ranks to load

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=common.SMOLLM2)
parser.add_argument("--rounds", type=int, default=7)
parser.add_argument("--formats", nargs="+", choices=CASES, default=list(CASES))
args = parser.parse_args()
source = common.local(args.model)


def seconds(index, ranks, verify):
    gc.collect()  # or this load would share the memory with the last
    start = time.perf_counter()
    mx.eval(effort.load(index, ranks=ranks, verify=verify)[0].parameters())
    return time.perf_counter() - start


def compare(label, index, ranks):
    """The fastest of each: fresh memory can cost a load several times what the checks do."""
    rounds = [[seconds(index, ranks, v) for v in (False, True)] for _ in range(args.rounds)]
    plain, checked = map(min, zip(*rounds, strict=True))
    print(f"{label:28}{ranks or 'all':>6}{plain:14.3f}{checked:12.3f}{checked / plain - 1:8.1%}")


def flip_a_bit(shard):
    with shard.open("r+b") as file:
        file.seek(shard.stat().st_size // 2)
        byte = file.peek(1)[0]
        file.write(bytes([byte ^ 1]))


def prove_that_it_checks(index):
    shard = max(index.parent.glob("*.safetensors"))
    flip_a_bit(shard)
    try:
        effort.load(index)
    except effort.EffortError:
        flip_a_bit(shard)
    else:
        raise SystemExit(f"the flipped bit in {shard} was not noticed")


def keep_only_the_shards_checksums(index):
    record = files.read_json(index)
    del record["metadata"]["checksum"], record["metadata"]["files"]
    for shard in record["metadata"]["shards"].values():
        del shard["header"], shard["tensors"]
    index.write_bytes(files.json_bytes(record))


print(f"{args.model}; {common.machine()}")
print(f"{'':28}{'ranks':>6}{'unchecked, s':>14}{'checked, s':>12}{'cost':>8}")
for flag in args.formats:
    with common.workspace() as work:
        (index,) = convert(source, work, quiet=True, **{flag: True})
        prove_that_it_checks(index)
        for ranks in CASES[flag]:
            compare(flag, index, ranks)
        if flag == "q8":
            keep_only_the_shards_checksums(index)
            prove_that_it_checks(index)
            compare("q8, without tensor checksums", index, None)
