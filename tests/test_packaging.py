"""The wheel, installed away from the checkout."""

import os
import zipfile

from tests.converting.helpers import python

USE_IT = """
import sys
sys.modules["torch"] = None  # it is only an extra
import effort
from effort import cli
from effort.backends.metal import kernel
print(effort.__file__, kernel.FOLDER, sep="\\n")
sys.exit(cli.main())
"""


def test_the_wheel_answers_in_an_empty_home_and_finds_its_kernels(pytestconfig, source, tmp_path):
    root, site = pytestconfig.rootpath, tmp_path / "site"
    built = python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, root)
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("effort-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    (home := tmp_path / "home").mkdir()
    variables = {k: v for k, v in os.environ.items() if k not in ("EFFORT_HOME", "XDG_CACHE_HOME")}
    variables |= {"PYTHONPATH": str(site), "HOME": str(home)}
    flags = "run", source, "The fox", "--max-tokens", 3
    result = python("-c", USE_IT, *flags, cwd=home, env=variables)
    assert result.returncode == 0, result.stderr
    package, kernels, answer = result.stdout.split("\n", 2)
    assert answer.strip() and "reply: 3 tokens" in result.stderr
    assert package.startswith(str(site)) and kernels == str(site / "effort/kernels")
    assert {p.name for p in (site / "effort/kernels").iterdir()} == {
        p.name for p in (root / "kernels").iterdir()
    }
    assert len(list(home.glob("**/effort/models/*/buckets/*Planes*.index.json"))) == 1
