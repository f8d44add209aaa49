"""A new target is one codebook and one container, written outside the package."""

import numpy as np
import pytest

from effort.backends import choose_encoder
from effort.checkpoint import open_checkpoint
from effort.families import layout
from effort.io import sources
from effort.io.progress import Progress
from effort.pipeline import fitting
from effort.pipeline.standard import Standard
from effort.quantize.codebooks import Codebook, Unit
from effort.quantize.ldlq import Coded
from tests import models


class Integers(Codebook):
    """3 to 6 bits a weight, with a step for each column. It stores the values, and packs none."""

    def prices(self, slot):
        return {str(bits): np.prod(slot.shape) * bits / 8 for bits in range(3, 7)}

    def losses(self, matrix, costs):
        rows, fisher = matrix.sample()
        return fisher * (np.square(rows) @ costs).sum() / 4.0 ** np.arange(3, 7)[None]

    def code(self, matrix, choice, block):
        errors, values, lost = block.weights, np.empty_like(block.weights), 0
        for j in reversed(range(len(errors))):
            aim = errors[j] + block.carried[j] + block.feedback[j, j + 1 :] @ errors[j + 1 :]
            step = np.abs(aim).max() / (2 ** (choice[0] + 2) - 1)
            values[j] = np.round(aim / step) * step
            errors[j] -= values[j]
            lost += block.costs[j] * np.square(aim - values[j]).sum()
        return Coded(errors, values, lost)

    def pack(self, matrix, choice, rows, fields, order):
        return {"values": np.concatenate(fields)[np.argsort(order)].T}


class Copy:
    """The source, with its matrices changed."""

    fixed_bytes, puts_left = 0, np.inf

    def __init__(self, checkpoint):
        self._source = checkpoint.folder.path
        self.units = [Unit(slot.name, (slot,)) for slot in layout.matrices(checkpoint.config)]

    def create(self, folder, types):
        for path in self._source.iterdir():
            if not (folder / path.name).exists():
                (folder / path.name).write_bytes(path.read_bytes())
        self._folder = folder
        return folder

    def put(self, slot, packed):
        self.puts_left -= 1
        if self.puts_left < 0:
            raise KeyboardInterrupt
        models.edit_tensors(
            self._folder,
            lambda t: t[slot.hf_name].copy_(t[slot.hf_name].new_tensor(packed["values"])),
        )


def fit(source, out):
    toy = Standard("toy", lambda checkpoint, *_: (Copy(checkpoint), Integers()))
    given = [fitting.Request(out, bits=3.5, format=toy)], choose_encoder("cpu", "fused", print)
    return fitting.run(
        open_checkpoint(sources.locate(source)), *given, Progress(), print, tokens=512
    )


def test_it_gets_a_calibrated_fit_with_progress_that_resumes(capsys, source, tmp_path, monkeypatch):
    (whole,) = fit(source, tmp_path / "whole")
    printed = capsys.readouterr().out
    assert "layer 1/3" in printed and "ETA" in printed
    assert 0 < float(printed.partition("result: KL ")[2].split()[0]) < 0.05
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Copy, "puts_left", 10)
        fit(source, tmp_path / "stopped")
    (resumed,) = fit(source, tmp_path / "stopped")
    assert "kept 1 of 3 layers" in capsys.readouterr().out
    assert models.snapshot(resumed) == models.snapshot(whole) != models.snapshot(source)
