"""A Hugging Face repository as a folder whose files arrive when they are asked for."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hf
from huggingface_hub import errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import (
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    http_stream_backoff,
)

from effort.errors import EffortError
from effort.io import files, gguf_names, tensorfile
from effort.io.folders import WEIGHT_ENDINGS, Folder
from effort.io.tensorfile import Stored

# Small files that mark a snapshot. Fetching one under the revision's name records that name in
# the cache, which is how an offline run finds the snapshot again.
_ANCHORS = ("config.json", "params.json")
_PASSING = (408, 429, 500, 502, 503, 504)  # the answers after which the client tries again
_TIMEOUT = 20
# Xet's own client raises RuntimeError, and a network's login page is no JSON: ValueError.
_FAILURES = (
    OSError, RuntimeError, ValueError,
    errors.HTTPError, errors.XetDownloadError, errors.RevisionResolutionError,
)  # fmt: skip

Answer = TypeVar("Answer")


class UnreachableError(EffortError):
    """The Hub gave no answer about the repository."""


@contextlib.contextmanager
def _explained(repository: str, downloading: str | None = None) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise EffortError(f"{repository} is not a folder or a repository name: {error}") from None
    except errors.SafetensorsParsingError:
        raise EffortError(f"{repository} holds a damaged safetensors file") from None
    except _FAILURES as error:
        raise _explain(repository, error, downloading) from error


def _explain(repository: str, error: BaseException, downloading: str | None) -> EffortError:
    if isinstance(error.__cause__, errors.HfHubHTTPError):
        error = error.__cause__
    if isinstance(error, errors.HfHubHTTPError):
        kind = UnreachableError if error.response.status_code in _PASSING else EffortError
        return kind(_explain_answer(repository, error))
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return EffortError(f"cannot store {repository} in the Hub cache: {error}")
    if downloading and not isinstance(error, errors.LocalEntryNotFoundError):
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return EffortError(
            f"the download of {downloading} from {repository} failed ({cause:.200}): run the same "
            "command again, with HF_HUB_DISABLE_XET=1 if it keeps failing"
        )
    return UnreachableError(
        f"cannot reach the Hub for {repository} ({type(error).__name__}), and the cache lacks it: "
        "check the connection and HF_HUB_OFFLINE, then run the same command again"
    )


def _explain_answer(repository: str, error: errors.HfHubHTTPError) -> str:
    status = error.response.status_code
    access = (
        f"accept its terms at https://huggingface.co/{repository} and run `hf auth login`, "
        "or give a local folder with --model"
    )
    if isinstance(error, errors.GatedRepoError):
        return f"{repository} is gated: {access}"
    if isinstance(error, errors.DisabledRepoError):
        return f"{repository} has been disabled on the Hub"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no such revision"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{repository} lacks {Path(error.response.url.path).name}"
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return (
            f"{repository} is not a folder here and was not found on the Hub: check the name, "
            "and run `hf auth login` if it is private"
        )
    if isinstance(error, errors.EgressLimitError) or status == 402:
        advice = f"the account's download allowance is used up. {error.server_message or ''}"
    elif status == 429:
        advice = "too many requests. Wait some minutes; `hf auth login` raises the limit"
    elif status in (401, 403):
        advice = access
    else:
        return f"the Hub failed to serve {repository} (HTTP {status}): try again later"
    return f"the Hub refused access to {repository} (HTTP {status}): {advice.strip():.400}"


def _patiently(ask: Callable[[], Answer]) -> Answer:
    """The client retries downloads, but not questions. Its back-off waits as the Hub tells it."""
    try:
        return ask()
    except errors.HfHubHTTPError as error:
        if error.response.status_code not in _PASSING:
            raise
        request = error.response.request
    http_backoff("GET", str(request.url), headers=request.headers, timeout=_TIMEOUT)
    return ask()


class Repository(Folder):
    """One commit of a repository, or the folder `inner` in it. Its `path` is in the Hub's cache."""

    repository: str

    def __init__(self, repository: str, snapshot: Path, names: set[str], inner: str = "") -> None:
        super().__init__(snapshot / inner)
        self.repository, self.label = repository, f"{repository}/{inner}".rstrip("/")
        self.revision = snapshot.name
        self.names = names
        self._place: dict[str, Any] = {"revision": self.revision, "subfolder": inner or None}
        self._sizes: dict[str, int] = {}

    def _download(self, name: str, dry_run: bool) -> Any:
        with _explained(self.repository, None if dry_run else name):
            return hf.hf_hub_download(self.repository, name, dry_run=dry_run, **self._place)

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

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        if not self.download_size(name):
            return super().read_range(name, start, stop)
        url = hf.hf_hub_url(self.repository, name, **self._place)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
        with (
            _explained(self.repository),
            http_stream_backoff("GET", url, headers=headers, timeout=_TIMEOUT) as answer,
        ):
            hf_raise_for_status(answer)
            if answer.status_code != 206:  # the answer would be the whole file
                raise EffortError(f"the Hub did not send the part of {name} that was asked for")
            return answer.read()

    def tensors(self, name: str) -> dict[str, Stored]:
        size = self.download_size(name)
        if not size:
            return super().tensors(name)
        ask = partial(hf.parse_safetensors_file_metadata, self.label, name, revision=self.revision)
        with _explained(self.label):
            remote = _patiently(ask)
        path = self.path / name
        start = size - max((t.data_offsets[1] for t in remote.tensors.values()), default=0)
        return {
            key: Stored(
                path, start + t.data_offsets[0], tensorfile.spec_of(path, key, t.dtype, t.shape)
            )
            for key, t in remote.tensors.items()
        }


def _snapshot(repository: str, revision: str | None, offline: bool) -> Path:
    """Asking the Hub also records the revision's name in the cache."""
    commit = hf.resolve_revision(repository, revision=revision, local_files_only=offline).resolved
    folder = repo_folder_name(repo_id=repository, repo_type="model")
    return Path(hf.constants.HF_HUB_CACHE, folder, "snapshots", commit)


def _gguf_model(repository: str, snapshot: Path, paths: set[str], wanted: str | None) -> Repository:
    """Large repositories keep each model's parts in a folder of their own."""
    inner, _, name = gguf_names.choose(paths, wanted, repository).rpartition("/")
    names = {path.rpartition("/")[2] for path in paths if path.rpartition("/")[0] == inner}
    (snapshot / inner).mkdir(parents=True, exist_ok=True)
    return Repository(repository, snapshot, names, inner).pick_gguf(name)


def _is_inside(path: str) -> bool:
    return all(map(files.is_name, path.split("/")))


def _online(repository: str, revision: str | None, gguf: str | None, patient: bool) -> Repository:
    ask = partial(hf.model_info, repository, revision=revision, timeout=_TIMEOUT)
    with _explained(repository):
        listed = (_patiently(ask) if patient else ask()).siblings or []
    paths = {file.rfilename for file in listed if _is_inside(file.rfilename)}
    names = set(filter(files.is_name, paths))
    anchor = next((name for name in _ANCHORS if name in names), None)
    has_weights = anchor and any(name.endswith(WEIGHT_ENDINGS) for name in names)
    if gguf or (gguf_names.models_among(paths) and not has_weights):
        with _explained(repository):
            snapshot = _patiently(partial(_snapshot, repository, revision, offline=False))
        return _gguf_model(repository, snapshot, paths, gguf)
    if anchor is None:
        found = ", ".join(sorted(names)[:5])
        raise EffortError(
            f"{repository} has no config.json, params.json or GGUF file (it has {found}): a "
            "whole checkpoint is needed, with any LoRA adapter merged into it"
        )
    with _explained(repository, anchor):
        snapshot = Path(hf.hf_hub_download(repository, anchor, revision=revision)).parent
    templates = {path for path in paths if path.startswith("additional_chat_templates/")}
    return Repository(repository, snapshot, names | templates)


def _cached(repository: str, revision: str | None, gguf: str | None) -> Folder | None:
    for anchor in () if gguf else _ANCHORS:
        with _explained(repository):
            cached = hf.try_to_load_from_cache(repository, anchor, revision=revision)
        folder = Folder(Path(cached).parent) if isinstance(cached, str) else None
        if folder and any(name.endswith(WEIGHT_ENDINGS) for name in folder.names):
            return folder
    with contextlib.suppress(EffortError), _explained(repository):
        snapshot = _snapshot(repository, revision, offline=True)
        here = {str(p.relative_to(snapshot)) for p in snapshot.rglob("*") if p.is_file()}
        return _gguf_model(repository, snapshot, here, gguf)
    return None


def open_repository(repository: str, revision: str | None, gguf: str | None = None) -> Folder:
    """What is in the cache serves at once, whatever the Hub's reason for not serving it again.

    `gguf` is the name or the tag of a GGUF file.
    """
    cached = _cached(repository, revision, gguf)
    try:
        return _online(repository, revision, gguf, patient=cached is None)
    except EffortError:
        if cached is None:
            raise
        return cached
