"""A repository on the Hugging Face Hub. It is read at one commit, and a folder is written in one."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled, RepositoryNotFoundError, RevisionNotFoundError

from accel_ckpt.errors import CheckpointError, escape, first_few
from accel_ckpt.store.remote.addresses import HUB_REPOSITORY
from accel_ckpt.store.remote.base import TransferError, refusal, without_secrets
from accel_ckpt.store.remote.buckets import BucketPath


class HubPath(BucketPath):
    IS_REPOSITORY = True

    def __init__(self, url: str) -> None:
        super().__init__(url)
        match = HUB_REPOSITORY.fullmatch(self._path)
        assert match
        self._top = self._path.removesuffix(match["below"] or "")
        self._repository, self._type = match["repository"], match["kind"] or "model"
        self._revision = unquote(match["revision"]) if match["revision"] else None
        self._api = HfApi()

    def _new_cache(self) -> None:
        super()._new_cache()
        self._commits: dict[str, str] = {}

    def _forget(self) -> None:
        super()._forget()
        self._commits.clear()

    @property
    def _below(self) -> str:
        return self._path.removeprefix(self._top)

    @property
    def _read_path(self) -> str:
        """Pinned to one commit, so that a push during the read cannot mix two versions."""
        if not self._path.startswith(self._top):  # The folder above a repository.
            raise FileNotFoundError(self._path)
        if not (commit := self._commits.get(self._top)):
            found = self._api.repo_info(self._repository, revision=self._revision, repo_type=self._type)
            commit = self._commits.setdefault(self._top, str(found.sha))
        prefix = "" if self._type == "model" else f"{self._type}s/"
        return f"{prefix}{self._repository}@{commit}{self._below}"

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """huggingface_hub has already retried where that helps, and waited where the Hub asked it to."""
        with super()._translating_errors():
            try:
                yield
            except HfHubHTTPError as error:
                status = getattr(error.response, "status_code", 500)
                if isinstance(error, RepositoryNotFoundError | RevisionNotFoundError):
                    raise FileNotFoundError(self._path) from None
                if status in (401, 403):
                    raise refusal(self, error) from None
                if status < 500 and status != 429:
                    raise TransferError(f"The Hub refuses {self}: {escape(without_secrets(error))}") from None
                raise
            except OfflineModeIsEnabled:
                raise TransferError(f"{self} is on the Hub, and HF_HUB_OFFLINE is set. Unset it.") from None

    def _read_range(self, offset: int, count: int) -> bytes:
        exactly = {"start": offset, "end": offset + count, "cache_type": "none", "size": self.size()}
        content: bytes = self._files.cat_file(self._read_path, **exactly)
        return content

    def commit(self, folder: Path, names: Collection[str], outdated: Collection[str]) -> None:
        """Uploads these files of a local folder in one commit. A missing repository is created as a private one."""
        api, repository = self._api, self._repository

        def path(name: str) -> str:
            return f"{self._below}/{name}".lstrip("/")

        def attempt() -> None:
            if not api.repo_exists(repository, repo_type=self._type):
                api.create_repo(repository, repo_type=self._type, private=True, exist_ok=True)
            if self._revision and not self.fresh()._at(self._top).is_dir():
                api.create_branch(repository, branch=self._revision, repo_type=self._type, exist_ok=True)
            present = self.fresh()
            removals = [CommitOperationDelete(path(n)) for n in outdated if n not in names and (present / n).is_file()]
            additions = [CommitOperationAdd(path(name), folder / name) for name in names]
            api.create_commit(
                repository,
                [*removals, *additions],
                commit_message="Upload with accel-ckpt",
                repo_type=self._type,
                revision=self._revision,
            )

        try:
            self._call(attempt)
        except FileNotFoundError:  # The Hub answers 404 for a repository that we may not write to.
            raise refusal(self, "it does not let this token write there") from None
        self._forget()
        if lacking := sorted(set(names).difference(self.files())):
            raise CheckpointError(
                f"The Hub left {first_few(lacking)} out of {self}, as it does with what a repository's .gitignore "
                "names. Change that file, and run this again."
            )
