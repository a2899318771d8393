"""The journal stores accepted requests and their outcomes.

A request enters the journal before it is acknowledged. It leaves when it ends, unless it changed a run: then it stays
until a snapshot holds its effect. Its image files are kept apart, once for each user.
"""

from collections.abc import Iterable

import anyio
import msgspec
from msgspec.structs import replace

from engine.records.base import decode, encode
from engine.records.images import Images, files_bytes
from engine.records.requests import Outcome, Request
from engine.records.sampling import Sample, Samples
from engine.records.training import ForwardBackward
from engine.store.database import Database, as_json
from engine.store.packing import pack, unpack
from engine.store.runs import Run
from engine.store.sampling_records import SamplingRecords

_ITS_IMAGES = "FROM journal_images JOIN images USING (owner, sha256) WHERE position"
_LAST_POSITION = 2**63 - 1
# A fast run's journal holds tens of thousands of requests, and nobody is answered while a batch of them is deleted.
_BATCH_ROWS = 500
_BATCH_BYTES = 16 << 20


class JournalEntry(msgspec.Struct, frozen=True, kw_only=True):
    """A row of the journal without its request, which can be large. `schema.sql` explains the columns."""

    position: int = 0
    request_id: str
    session_id: str
    run_id: str | None
    is_sample: bool = False
    tokens: int = 0
    folder: str | None = None
    version: str | None = None
    # The API needs this to word the outcome, so it is kept with the request's future.
    note: bytes | None = None
    size_bytes: int = 0
    pending: bool = True


class StoredFuture(msgspec.Struct, frozen=True):
    session_id: str
    note: bytes | None
    outcome: bytes | None

    def decoded(self) -> Outcome | None:
        return None if self.outcome is None else decode(unpack(self.outcome), Outcome)


class _Cut(msgspec.Struct):
    run_id: str
    session_id: str | None
    position: int


class Journal:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.sampling_records = SamplingRecords(database)
        self._discarded_sessions: set[str] = set()
        # For each run that has a cut, this is the position that `purge` has reached.
        self._purged_through: dict[str, int] = {}

    def append(self, entry: JournalEntry, request: Request) -> JournalEntry:
        """Stores a request with its pending future, and returns the entry with its position and size filled in."""
        images = _images_of(request)
        encoded = encode(_with_files(request, {}))
        with self._database.transaction():
            self._database.insert("futures", request_id=entry.request_id, session_id=entry.session_id, note=entry.note)
            position = self._database.insert(
                "journal",
                request_id=entry.request_id,
                session_id=entry.session_id,
                run_id=entry.run_id,
                is_sample=entry.is_sample,
                tokens=entry.tokens,
                folder=entry.folder,
                version=entry.version,
                request=pack(encoded),
            )
            if images:
                self._add_images(images, position, entry.session_id)
        return replace(entry, position=position, size_bytes=len(encoded) + files_bytes(images))

    def _add_images(self, images: Images, position: int, session_id: str) -> None:
        owner = self._database.value("SELECT owner FROM sessions WHERE id = ?", session_id)
        files = [(owner, sha256, content) for sha256, content in images.files.items()]
        self._database.write_many("INSERT INTO images VALUES (?, ?, ?) ON CONFLICT DO NOTHING", files)
        names = [(position, owner, sha256) for sha256 in images.files]
        self._database.write_many("INSERT INTO journal_images VALUES (?, ?, ?)", names)

    def entries(self) -> list[JournalEntry]:
        return self._database.rows(
            JournalEntry,
            f"""SELECT position, request_id, journal.session_id, run_id, is_sample, tokens, folder, version, note,
                      length(request) + (SELECT ifnull(sum(length(content)), 0) {_ITS_IMAGES} = journal.position)
                          AS size_bytes,
                      futures.session_id NOT NULL AND outcome IS NULL AS pending
               FROM journal LEFT JOIN futures USING (request_id) ORDER BY position""",
        )

    def sessions(self) -> list[str]:
        """Returns the ids of the sessions that have a future or an entry."""
        return self._database.column("SELECT session_id FROM futures UNION SELECT session_id FROM journal")

    def request(self, entry: JournalEntry) -> Request:
        encoded = self._database.value("SELECT request FROM journal WHERE position = ?", entry.position)
        request: Request = decode(unpack(encoded), Request)
        if not _images_of(request):
            return request
        files = self._database.raw_rows(f"SELECT sha256, content {_ITS_IMAGES} = ?", entry.position)
        return _with_files(request, {file["sha256"]: file["content"] for file in files})

    def replace_request(self, entry: JournalEntry, request: Request) -> None:
        self._database.write("UPDATE journal SET request = ? WHERE position = ?", pack(encode(request)), entry.position)

    def drop(self, entries: Iterable[JournalEntry]) -> None:
        # The position alone would not do, because that of an entry whose transaction failed is given to the next one.
        keys = ((entry.position, entry.request_id) for entry in entries)
        self._database.write_many("DELETE FROM journal WHERE position = ? AND request_id = ?", keys)

    def cut(self, run: Run, position: int = _LAST_POSITION) -> None:
        """Marks the run's requests up to that position, or else all of them, for `purge` to delete."""
        self._database.insert("journal_cuts", run_id=run.id, position=position)

    def discard_session(self, session_id: str) -> None:
        """Marks a finished session's requests and results for `purge` to delete.

        The mark is not stored, because a server that starts looks for what finished sessions have left.
        """
        self._discarded_sessions.add(session_id)
        self.sampling_records.drop_session(session_id)

    async def purge(self) -> None:
        """Deletes all that is marked, one batch in each turn of the event loop. Raises `ServerError`."""
        while self.purge_batch():
            await anyio.lowlevel.checkpoint()

    def purge_batch(self) -> bool:
        """Deletes one batch of what is marked, in a transaction of its own, and returns whether more may be left."""
        if self._discarded_sessions:
            self._purge_session(next(iter(self._discarded_sessions)))
            return True
        cut = self._database.row(
            _Cut, "SELECT run_id, session_id, position FROM journal_cuts LEFT JOIN runs ON id = run_id LIMIT 1"
        )
        if cut:
            self._purge_cut(cut)
        return cut is not None

    def _purge_session(self, session_id: str) -> None:
        for table, column in (("journal", "request"), ("futures", "outcome")):
            select = f"SELECT rowid, length({column}) FROM {table} WHERE session_id = ?"
            if rowids := self._database.batch(select, session_id, max_rows=_BATCH_ROWS, max_bytes=_BATCH_BYTES):
                self._database.delete_rows(table, rowids)
                return
        self._discarded_sessions.remove(session_id)

    def _purge_cut(self, cut: _Cut) -> None:
        # The journal is indexed by session, so a batch is taken from the session's rows, whichever run they belong to.
        # Each batch starts where the last one ended, or the rows of other runs would be read again every time.
        start = self._purged_through.get(cut.run_id, 0)
        window = "session_id = ? AND position > ? AND position <= ?"
        select = f"SELECT position, length(request) FROM journal WHERE {window} ORDER BY position"
        positions = self._database.batch(
            select, cut.session_id, start, cut.position, max_rows=_BATCH_ROWS, max_bytes=_BATCH_BYTES
        )
        if positions:
            delete = f"DELETE FROM journal WHERE {window} AND run_id = ? AND NOT is_sample"
            end = positions[-1]
            self._database.freeing(lambda: self._database.write(delete, cut.session_id, start, end, cut.run_id))
            self._purged_through[cut.run_id] = end
        else:
            delete = "DELETE FROM journal_cuts WHERE run_id = ?"
            self._database.freeing(lambda: self._database.write(delete, cut.run_id))
            self._purged_through.pop(cut.run_id, None)

    def future(self, request_id: str) -> StoredFuture | None:
        return self._database.row(StoredFuture, "SELECT * FROM futures WHERE request_id = ?", request_id)

    def known(self, request_ids: list[str]) -> list[str]:
        """Returns those of the request ids that have a future."""
        sql = "SELECT request_id FROM futures WHERE request_id IN (SELECT value FROM json_each(?))"
        return self._database.column(sql, as_json(request_ids))

    def set_outcomes(self, ended: Iterable[tuple[JournalEntry, Outcome]]) -> None:
        """Stores the outcomes of requests. A sample's records are stored apart, since they outlive its result."""
        with self._database.transaction():
            rows = []
            for entry, outcome in ended:
                if isinstance(outcome, Samples) and outcome.records:
                    self.sampling_records.add(entry.session_id, entry.request_id, outcome.records)
                    outcome = replace(outcome, records=())
                rows.append((entry.request_id, entry.session_id, entry.note, pack(encode(outcome))))
            self._database.write_many(
                """INSERT INTO futures (request_id, session_id, note, outcome) VALUES (?, ?, ?, ?)
                   ON CONFLICT (request_id) DO UPDATE SET note = excluded.note, outcome = excluded.outcome""",
                rows,
            )

    def drop_outcomes(self, request_ids: Iterable[str]) -> None:
        keys = [(key,) for key in request_ids]
        self._database.freeing(lambda: self._database.write_many("DELETE FROM futures WHERE request_id = ?", keys))

    def bytes_of_run(self, run: Run) -> int:
        sql = "SELECT sum(length(request)) FROM journal WHERE session_id = ? AND run_id = ? AND NOT is_sample"
        return int(self._database.value(sql, run.session_id, run.id) or 0)


def _images_of(request: Request) -> Images | None:
    return request.images if isinstance(request, ForwardBackward | Sample) else None


def _with_files(request: Request, files: dict[str, bytes]) -> Request:
    if isinstance(request, ForwardBackward | Sample) and request.images:
        return replace(request, images=replace(request.images, files=files))
    return request
