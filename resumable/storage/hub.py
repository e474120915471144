"""Files on the Hugging Face Hub, whose branches move."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from huggingface_hub import HfApi

from resumable.storage.retry import Retrier
from resumable.storage.stores import file_system


class HubFile(NamedTuple):
    url: str  # with a commit in place of the branch
    name: str  # the same at any commit
    blob: str  # it changes with the contents


class Commits:
    """Resolves each branch once, so that all files of a source are read at one commit."""

    def __init__(self, retrier: Retrier) -> None:
        self._retrier = retrier
        self._known: dict[tuple[str, str, str], str] = {}

    def file(self, url: str, options: Mapping[str, Any] | None) -> HubFile | None:
        """Resolve a URL to a file at a commit. Return None if the URL does not name a file of a repository."""
        if not url.startswith("hf://") or url.startswith("hf://buckets/"):
            return None
        return self._retrier.call(partial(self._file, url, options), url)

    def _file(self, url: str, options: Mapping[str, Any] | None) -> HubFile:
        system, path = file_system(url, options)
        found = system.resolve_path(path)
        kind, repository, revision = branch = found.repo_type, found.repo_id, found.revision
        if branch not in self._known:
            hub = HfApi(system.endpoint, system.token)
            self._known.setdefault(branch, hub.repo_info(repository, repo_type=kind, revision=revision).sha or revision)
        folder = f"{'' if kind == 'model' else f'{kind}s/'}{repository}@{self._known[branch]}"
        pinned = f"{folder}/{found.path_in_repo}"
        system.ls(pinned.rpartition("/")[0])  # it is cached, and answers for the other files too
        return HubFile(f"hf://{pinned}", f"{repository}/{found.path_in_repo}", system.info(pinned).get("blob_id") or "")
