"""`convert` replaces only what it wrote, and a user can change a template on purpose."""

import shutil

import pytest

import effort
from effort import store
from effort.convert import convert
from effort.pipeline.small import COPIES
from tests import models
from tests.converting.helpers import unseal
from tests.running import refuses, run, succeeds

TEMPLATE = "chat_template.jinja"
MINE = "{% for m in messages %}Q: {{ m.content }}{% endfor %}"


@pytest.fixture
def again(source, out):
    return "convert", "--model", source, "--out", out, "--q8"


def prompt(folder):
    chat = [{"role": "user", "content": "Why?"}]
    return effort.load(folder)[1].apply_chat_template(chat, tokenize=False)


def copies(folder):
    return [path.read_text() for path in (folder / COPIES).iterdir()]


@pytest.mark.parametrize("name", ["tokenizer.json", TEMPLATE, "generation_config.json"])
def test_the_users_own_file_is_kept_and_checked(capsys, source, out, again, name):
    out.mkdir()
    mine = (source / name).read_text() + " "
    (out / name).write_text(mine)
    for flags in ([], [], ["--force"]):
        result = run(capsys, *again, *flags)
        assert result.code == 0 and f"kept your own {out / name}" in result.err
        assert (out / name).read_text() == mine
    (out / name).write_text(mine + " ")
    for command in (("verify", out), again):
        assert f"--accept {name}" in refuses(capsys, *command)
    (out / name).unlink()
    assert run(capsys, *again)[::2] == (0, "")
    assert (out / name).read_text() == (source / name).read_text()


@pytest.mark.parametrize(("name", "text"), [("tokenizer.json", "{}"), (TEMPLATE, "{{ 1 + 'a' }}")])
def test_a_users_file_that_could_not_run_is_refused(capsys, out, again, name, text):
    out.mkdir()
    (out / name).write_text(text)
    for flags in ([], ["--force"], ["--dry-run"]):
        assert f"your own {name}" in refuses(capsys, *again, *flags)
    assert models.snapshot(out) == {name: text.encode()}


def test_a_users_tokenizer_with_too_many_tokens_is_refused(capsys, source, out, tmp_path):
    narrow = models.save(tmp_path / "narrow", vocab_size=256, tokenizer=False)
    out.mkdir()
    shutil.copy(source / "tokenizer.json", out)
    assert "the model has 256" in refuses(capsys, "convert", "--model", narrow, "--out", out)


def test_force_leaves_only_the_new_sources_files_of_those_it_wrote(capsys, source, out, again):
    out.mkdir()
    for name in ("generation_config.json", "config.json"):
        shutil.copy(source / name, out)
    (out / "buckets-Q8-00001-of-00003 copy.safetensors").write_text("mine")
    (out / "tokenizer.json.new").write_text("mine")
    mine = models.snapshot(out)
    succeeds(capsys, *again, "--planes")
    for name in (TEMPLATE, "generation_config.json"):
        (source / name).unlink()
    assert f"{TEMPLATE} is not the source's any more" in run(capsys, *again).err
    succeeds(capsys, *again, "--force", "--outliers", 1)
    assert not (out / TEMPLATE).exists() and not (out / COPIES).exists()
    assert mine.items() <= models.snapshot(out).items()
    assert succeeds(capsys, "verify", out).count(": ok") == 2


def test_force_on_a_folder_of_the_first_release_keeps_copies(capsys, source, out, again):
    succeeds(capsys, *again)
    unseal(out / store.index_name("Q8"))
    (out / TEMPLATE).write_text(MINE)
    succeeds(capsys, *again)
    assert (out / TEMPLATE).read_text() == MINE
    (source / TEMPLATE).unlink()
    succeeds(capsys, *again, "--force")
    assert not (out / TEMPLATE).exists() and copies(out) == [MINE]


def test_mending_an_edit_loses_nothing(capsys, source, out, again):
    succeeds(capsys, *again)
    (out / TEMPLATE).write_text(MINE)
    assert COPIES in run(capsys, *again).err
    assert (out / TEMPLATE).read_text() == (source / TEMPLATE).read_text()
    assert copies(out) == [MINE]


def test_changing_a_template_on_purpose(capsys, out, again):
    succeeds(capsys, *again, "--planes")
    (out / TEMPLATE).write_text(MINE)
    advice = refuses(capsys, "generate", "--model", out, "--prompt", "Why?").split("`")[1]
    assert succeeds(capsys, *advice.split()[1:]).count(": ok") == 2
    succeeds(capsys, *again, "--planes", "--force")
    assert prompt(out) == "Q: Why?"
    (out / TEMPLATE).unlink()
    succeeds(capsys, "verify", out, "--accept", out / TEMPLATE)
    (out / TEMPLATE).write_text(MINE)
    assert f"no checksum of {TEMPLATE}" in run(capsys, "verify", out).err


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("config.json", "from the index"),
        ("tekken.json", "no tokenizer or template file"),
        (store.shard_name("Q8", 0, 3), "no tokenizer or template file"),
        ("tokenizer.json", "not valid JSON"),
        (TEMPLATE, "tokenizer.json is damaged"),
    ],
)
def test_what_cannot_be_accepted(capsys, out, again, name, cause):
    succeeds(capsys, *again)
    (out / "tokenizer.json").write_text("{")
    assert cause in refuses(capsys, "verify", out, "--accept", name)


def test_damage_in_the_sources_own_folder_is_not_vouched_for(capsys, source):
    convert(source, source, q8=True, quiet=True)
    (source / TEMPLATE).write_text(MINE)
    command = "convert", "--model", source, "--out", source, "--planes"
    assert "put it back" in refuses(capsys, *command)
    succeeds(capsys, *command, "--force")
    assert succeeds(capsys, "verify", source).count(": ok") == 2
    assert (source / TEMPLATE).read_text() == MINE


def test_a_tokenizer_can_be_added_afterwards(capsys, source, out, again, tmp_path):
    added = [*source.glob("tokenizer*"), source / TEMPLATE]
    added = [path.rename(tmp_path / path.name) for path in added]
    assert "has no tokenizer" in run(capsys, *again).err
    for path in added:
        shutil.copy(path, out)
    succeeds(capsys, *again, "--force")
    assert prompt(out).startswith("user: Why?")
