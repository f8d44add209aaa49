"""A Hugging Face repository as a folder whose files arrive when they are asked for."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from huggingface_hub import errors

from effort.errors import EffortError
from effort.io import tensorfile
from effort.io.folders import Folder
from effort.io.tensorfile import Stored

# Small files that mark a snapshot. Fetching one under the revision's name records that name in
# the cache, which is how an offline run finds the snapshot again.
_ANCHORS = ("config.json", "params.json")
_WEIGHTS = (".safetensors", ".bin", ".pth", ".pt")


class UnreachableError(EffortError):
    """The Hub gave no answer about the repository."""


@contextlib.contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise EffortError(f"{repository} is not a folder or a repository name: {error}") from None
    except errors.SafetensorsParsingError:
        raise EffortError(f"{repository} holds a damaged safetensors file") from None
    except (OSError, errors.HTTPError) as error:
        raise _explain(repository, error) from error


def _explain(repository: str, error: BaseException) -> EffortError:
    if isinstance(error.__cause__, errors.HfHubHTTPError):
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    access = (
        f"accept its terms at https://huggingface.co/{repository} and run `hf auth login`, "
        "or give a local folder with --model"
    )
    if isinstance(error, errors.GatedRepoError):
        return EffortError(f"{repository} is gated: {access}")
    if isinstance(error, errors.RevisionNotFoundError):
        return EffortError(f"{repository} has no such revision")
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return EffortError(
            f"{repository} is not a folder here and was not found on the Hub: check the name, "
            "and run `hf auth login` if it is private"
        )
    if status in (401, 403):
        return EffortError(f"the Hub refused access to {repository} (HTTP {status}): {access}")
    if isinstance(error, OSError) and error.errno:
        return EffortError(f"cannot store {repository} in the Hub cache: {error}")
    reason = f"HTTP {status}" if status else type(error).__name__
    return UnreachableError(
        f"cannot reach the Hub for {repository} ({reason}), and the cache lacks it: "
        "check the connection and HF_HUB_OFFLINE, then run the same command again"
    )


class Repository(Folder):
    """One commit of a repository. Its `path` is the snapshot in the Hub's cache."""

    def __init__(self, repository: str, snapshot: Path, names: set[str]) -> None:
        super().__init__(snapshot)
        self.repository = self.label = repository
        self.revision = snapshot.name
        self.names = names
        self._sizes: dict[str, int] = {}

    def _download(self, name: str, dry_run: bool) -> Any:
        with _explained(self.label):
            return hf.hf_hub_download(self.label, name, revision=self.revision, dry_run=dry_run)

    def fetch(self, name: str) -> Path:
        if self.download_size(name):
            self._download(name, dry_run=False)
        return self.path / name

    def download_size(self, name: str) -> int:
        """Asking also proves access to the file."""
        if (self.path / name).exists():
            return 0
        if name not in self._sizes:
            self._sizes[name] = self._download(name, dry_run=True).file_size or 1
        return self._sizes[name]

    def tensors(self, name: str) -> dict[str, Stored]:
        size = self.download_size(name)
        if not size:
            return super().tensors(name)
        with _explained(self.label):
            remote = hf.parse_safetensors_file_metadata(self.label, name, revision=self.revision)
        path = self.path / name
        start = size - max((t.data_offsets[1] for t in remote.tensors.values()), default=0)
        return {
            key: Stored(
                path, start + t.data_offsets[0], tensorfile.spec_of(path, key, t.dtype, t.shape)
            )
            for key, t in remote.tensors.items()
        }


def _online(repository: str, revision: str | None) -> Repository:
    with _explained(repository):
        listed = hf.model_info(repository, revision=revision, timeout=20).siblings or []
        names = {f.rfilename for f in listed if "/" not in f.rfilename and f.rfilename[0] != "."}
        anchor = next((name for name in _ANCHORS if name in names), None)
        if anchor is None:
            found = ", ".join(sorted(names)[:5])
            raise EffortError(
                f"{repository} has no config.json or params.json (it has {found}): a "
                "full-precision checkpoint is needed, with any LoRA adapter merged into it"
            )
        snapshot = Path(hf.hf_hub_download(repository, anchor, revision=revision)).parent
    return Repository(repository, snapshot, names)


def open_repository(repository: str, revision: str | None) -> Folder:
    try:
        return _online(repository, revision)
    except EffortError:
        # What is in the cache serves whatever the Hub's reason for not serving it again.
        for anchor in _ANCHORS:
            cached = hf.try_to_load_from_cache(repository, anchor, revision=revision)
            folder = Folder(Path(cached).parent) if isinstance(cached, str) else None
            if folder and any(name.endswith(_WEIGHTS) for name in folder.names):
                return folder
        raise
