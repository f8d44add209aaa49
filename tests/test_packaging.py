"""The wheel, installed away from the checkout."""

import os
import zipfile

from tests.converting.helpers import python

USE_IT = """
import sys, effort
from effort import cli
from effort.backends.metal import kernel
print(effort.__file__, kernel.FOLDER, sep="\\n")
sys.exit(cli.main())
"""


def test_the_wheel_converts_and_finds_its_kernels(pytestconfig, source, out, tmp_path):
    root, site = pytestconfig.rootpath, tmp_path / "site"
    built = python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, root)
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("effort-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    flags = "convert", "--model", source, "--out", out, "--backend", "reference"
    result = python("-c", USE_IT, *flags, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert result.returncode == 0, result.stderr
    package, kernels = result.stdout.splitlines()[:2]
    assert package.startswith(str(site)) and kernels == str(site / "effort/kernels")
    assert {p.name for p in (site / "effort/kernels").iterdir()} == {
        p.name for p in (root / "kernels").iterdir()
    }
    assert (out / "buckets-FP16.safetensors.index.json").exists()
