"""The model card says whose weights these are, and a source's text stays text in it."""

from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from effort.checkpoint import open_checkpoint
from effort.io.sources import locate
from effort.writers import card
from tests.sources.gguf_files import rewritten

LLAMA = Path(__file__).parents[1] / "sources" / "samples" / "llama.gguf"
FIGURES = {"size": 76_000_000, "bits": 4.5, "kl": 0.0412, "top1": 0.893, "method": "On a text."}


def card_of(source, **changes):
    given = FIGURES | {"format": "mlx", "file_name": "my model", "command": "effort convert"}
    return card.model_card(open_checkpoint(locate(source)), **given | changes).decode()


def test_a_snapshot_of_the_hub_is_named_with_its_licence(source, tmp_path):
    snapshot = tmp_path / "models--org--Tiny-Chat" / "snapshots" / ("0" * 40)
    snapshot.parent.mkdir(parents=True)
    source.rename(snapshot)
    (snapshot / "README.md").write_text("---\nlicense: mit\nbase_model: org/Tiny\n---\n")
    text = card_of(snapshot)
    data = ModelCard(text).data
    assert (data.base_model, data.base_model_relation) == ("org/Tiny-Chat", "quantized")
    assert (data.license, data.library_name) == ("mit", "mlx")
    assert "| 76.0 MB | 4.50 | 0.0412 | 89.3% |" in text and "On a text." in text
    assert "mlx_lm.chat --model 'my model'" in text and str(tmp_path) not in text


@pytest.mark.parametrize(
    ("front", "base", "licence"),
    [
        ("base_model: org/Parent\nlicense: [mit]", None, "mit"),
        ("base_model: [org/Same]\nbase_model_relation: quantized", "org/Same", None),
        ("base_model: /home/me/x\nbase_model_relation: quantized\nlicense: <b>", None, None),
        ("license: [", None, None),
    ],
)
def test_a_folder_is_known_by_its_card(source, front, base, licence):
    (source / "README.md").write_text(f"---\n{front}\n---\n")
    assert card.provenance(open_checkpoint(locate(source)))[:3] == (source.name, base, licence)


@pytest.mark.parametrize(("listed", "base"), [("Tiny-Chat", "org/Tiny-Chat"), ("Tiny", None)])
def test_a_gguf_file_is_known_by_its_keys(tmp_path, listed, base):
    keys = {
        "general.name": "Tiny Chat",
        "general.license": "other",
        "general.license.name": "own-terms",
        "general.base_model.0.repo_url": f"https://huggingface.co/org/{listed}",
    }
    checkpoint = open_checkpoint(locate(rewritten(LLAMA, tmp_path / "sha256-0a", keys)))
    assert card.provenance(checkpoint) == ("Tiny-Chat", base, "other", "own-terms", None)


def test_the_longest_and_oddest_text_stays_short_and_inert(tmp_path):
    odd = "`\n---\n# <script>[é](x)" * 500
    keys = {
        "general.name": odd,
        "general.license": "a" * 64,
        "general.license.name": "b" * 64,
        "general.license.link": "https://" + "c" * 200,
        "general.source.repo_url": "d" * 96 + "/" + "e" * 96,
    }
    source = rewritten(LLAMA, tmp_path / "odd.gguf", keys)
    text = card_of(source, format="gguf", file_name=odd, command=odd, method="é" * 5000)
    assert len(text.encode()) <= card.MOST_BYTES
    assert ModelCard(text).data.license == "a" * 64
    assert all(line.startswith("    ") for line in text.splitlines() if "<" in line)
