import os
import shutil
import tempfile

# Test workers share the cores, and a spinning OpenMP or BLAS thread starves the other worker.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, settings

# A developer's kept models must not stand in for the Hub's.
_HOME = tempfile.TemporaryDirectory()
os.environ["EFFORT_HOME"] = _HOME.name
_MAY_SKIP = not os.environ.get("EFFORT_REQUIRE_ALL")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def _refuse_a_skip(report, expected):
    if report.skipped and not hasattr(report, "wasxfail") and not expected and not _MAY_SKIP:
        report.outcome, report.longrepr = "failed", f"an unexpected skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """In CI only a `skipif` mark, which names a platform, may skip a test."""
    marked = call.when == "setup" and any(m.args[0] for m in item.iter_markers("skipif"))
    return _refuse_a_skip((yield), marked)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _refuse_a_skip((yield), expected=False)


@pytest.fixture(scope="session")
def saved_mistral(tmp_path_factory):
    from tests import models

    return models.save(tmp_path_factory.mktemp("saved") / "tiny", num_hidden_layers=3)


@pytest.fixture
def source(saved_mistral, tmp_path):
    """A three-layer checkpoint that the test may change."""
    return shutil.copytree(saved_mistral, tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def buckets(tmp_path_factory):
    """A folder with a tiny Mistral and both its formats. Rows are long enough for vectors."""
    from effort.convert import convert
    from tests import models

    folder = models.save(tmp_path_factory.mktemp("buckets"), hidden_size=128, intermediate_size=192)
    convert(folder, folder, fp16=True, q8=True, quiet=True)
    return folder
