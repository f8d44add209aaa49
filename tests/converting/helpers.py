import contextlib
import json
import subprocess
import sys

from safetensors.numpy import load_file

from effort.convert import convert
from tests import running


def stored(folder, kind="Q8"):
    """Every tensor, read by the safetensors library and not by the store."""
    shards = sorted(folder.glob(f"buckets-{kind}-*.safetensors"))
    return {name: tensor for shard in shards for name, tensor in load_file(shard).items()}


def index(folder, kind="Q8"):
    return json.loads((folder / f"buckets-{kind}.safetensors.index.json").read_text())


def unseal(path):
    """Make an index as the first release wrote it, with a checksum per shard and no other."""
    record = json.loads(path.read_text())
    metadata = record["metadata"]
    del metadata["checksum"], metadata["files"]
    if metadata["format_version"] == 1:
        del metadata["matrices"]
    for shard in metadata["shards"].values():
        del shard["header"], shard["tensors"]
    path.write_text(json.dumps(record))
    return path


@contextlib.contextmanager
def flipped(path, at, bit=0):
    """One bit of a file is wrong while the block runs."""
    original = path.read_bytes()
    data = bytearray(original)
    data[at] ^= 1 << bit
    path.write_bytes(data)
    yield
    path.write_bytes(original)


def converted(source, out):
    convert(source, out, q8=True, quiet=True)
    return stored(out)


def refusal(capsys, source, out, *flags):
    """The one-line error of a conversion that must leave no index."""
    message = running.refuses(capsys, "convert", "--model", source, "--out", out, "--q8", *flags)
    assert not list(out.glob("*.index.json"))
    return message


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
