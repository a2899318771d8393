"""One user's view of the store. Routes reach sessions, runs, samplers and checkpoints only through it.

Another user's things get the same answer as things that do not exist, admin or not.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, Request

from engine.api.common.bodies import brief
from engine.api.common.keys import authenticate
from engine.api.common.services import Services, services_of
from engine.records.errors import NotFoundError, UserError
from engine.store import Checkpoint, Run, Session, StoredSampler
from engine.store.uploads import Upload

_Owned = TypeVar("_Owned", Session, Run, StoredSampler, Checkpoint, Upload)


@dataclass(frozen=True, slots=True)
class Access:
    """Looks things up in the store on behalf of one user, and raises `NotFoundError` for those of others."""

    services: Services
    owner: str

    def session(self, session_id: str) -> Session:
        return self._own(self.services.store.sessions.get, session_id, "session")

    def run(self, run_id: str) -> Run:
        return self._own(self.services.store.runs.get, run_id, "training run")

    def sampler(self, sampler_id: str) -> StoredSampler:
        return self._own(self.services.store.samplers.get, sampler_id, "sampling session")

    def cached_sampler(self, sampler_id: str) -> StoredSampler:
        """Returns a sampler from the cache. That is safe for a sample, because scheduling reads the sampler again."""
        return self._own(self.services.store.samplers.get_cached, sampler_id, "sampling session")

    def checkpoint(self, path: str) -> Checkpoint:
        return self._own(self.services.store.checkpoints.get, path, "checkpoint")

    def upload(self, upload_id: str) -> Upload:
        return self._own(self.services.store.uploads.get, upload_id, "upload")

    def readable_checkpoint(self, path: str) -> Checkpoint:
        """Returns a checkpoint whose weights the user may train from or sample from."""
        checkpoint = self.downloadable_checkpoint(path)
        if checkpoint.recipients and checkpoint.owner != self.owner:
            raise UserError(f"{checkpoint.path} is encrypted: download it, decrypt it and import the files")
        return checkpoint

    def downloadable_checkpoint(self, path: str) -> Checkpoint:
        """Returns a checkpoint that is the user's own or is published."""
        return self.services.store.checkpoints.use(path, self.owner) or self.checkpoint(path)

    def _own(self, get: Callable[[str], _Owned], key: str, noun: str) -> _Owned:
        with suppress(NotFoundError):
            if (found := get(key)).owner == self.owner:
                return found
        raise NotFoundError(f"you have no {noun} {brief(key)}: it never existed, was deleted or has expired")


async def access_of(request: Request) -> Access:
    # These are called directly, because FastAPI's work for each further dependency would slow the busiest routes.
    return Access(services_of(request), (await authenticate(request)).name)


Accessor = Annotated[Access, Depends(access_of)]
