"""Accepted requests and their outcomes.

A request enters the journal before it is acknowledged. It leaves when it ends, unless it changed a run: then it stays
until a snapshot holds its effect. Its image files are kept apart, once for each user.
"""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from engine.records.base import decode, encode
from engine.records.images import Images, files_bytes
from engine.records.requests import Outcome, Request
from engine.records.sampling import Sample, Samples
from engine.records.training import ForwardBackward
from engine.store.database import Database
from engine.store.packing import pack, unpack
from engine.store.runs import Run
from engine.store.sampling_records import SamplingRecords

_ITS_IMAGES = "FROM journal_images JOIN images USING (owner, sha256) WHERE position"
_CUT_AT_ONCE = 1000  # requests, of the tens of thousands that a fast run's snapshot holds


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    """A journal row without its request, which can be large."""

    position: int = 0
    request_id: str
    session_id: str
    run_id: str | None  # the run that it trains, or whose weights it samples
    is_sample: bool = False
    tokens: int = 0
    folder: str | None = None  # that it loads or samples
    version: str | None = None  # the unnamed version that it publishes or samples
    note: bytes | None = None  # kept with its future
    size_bytes: int = 0
    pending: bool = True


class StoredFuture(msgspec.Struct, frozen=True):
    session_id: str
    note: bytes | None
    outcome: bytes | None

    def decoded(self) -> Outcome | None:
        return None if self.outcome is None else decode(unpack(self.outcome), Outcome)


class _File(msgspec.Struct):
    sha256: str
    content: bytes


class Journal:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.sampling_records = SamplingRecords(database)

    def append(self, entry: Entry, request: Request) -> Entry:
        """Returns the entry with its position and size."""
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

    def entries(self) -> list[Entry]:
        return self._database.rows(
            Entry,
            f"""SELECT position, request_id, journal.session_id, run_id, is_sample, tokens, folder, version, note,
                      length(request) + (SELECT ifnull(sum(length(content)), 0) {_ITS_IMAGES} = journal.position)
                          AS size_bytes,
                      futures.session_id NOT NULL AND outcome IS NULL AS pending
               FROM journal LEFT JOIN futures USING (request_id) ORDER BY position""",
        )

    def sessions(self) -> list[str]:
        """Those that have a future or an entry."""
        return self._database.column("SELECT session_id FROM futures UNION SELECT session_id FROM journal")

    def request(self, entry: Entry) -> Request:
        encoded = self._database.value("SELECT request FROM journal WHERE position = ?", entry.position)
        request: Request = decode(unpack(encoded), Request)
        if not _images_of(request):
            return request
        files = self._database.rows(_File, f"SELECT sha256, content {_ITS_IMAGES} = ?", entry.position)
        return _with_files(request, {file.sha256: file.content for file in files})

    def replace_request(self, entry: Entry, request: Request) -> None:
        self._database.write("UPDATE journal SET request = ? WHERE position = ?", pack(encode(request)), entry.position)

    def drop(self, entries: Iterable[Entry]) -> None:
        # Not by position alone: that of an entry whose transaction failed is given to the next one.
        keys = ((entry.position, entry.request_id) for entry in entries)
        self._database.write_many("DELETE FROM journal WHERE position = ? AND request_id = ?", keys)

    def cut(self, run: Run, position: int) -> None:
        """Marks the run's requests up to that position as held by its snapshot. `drop_cut` then deletes them."""
        self._database.insert("journal_cuts", run_id=run.id, position=position)

    def drop_cut(self) -> bool:
        """Deletes a batch of what has been cut, and returns whether more may be left."""
        batch = """SELECT journal.position FROM journal_cuts AS cut
                   CROSS JOIN runs ON runs.id = cut.run_id
                   CROSS JOIN journal ON journal.session_id = runs.session_id AND journal.position <= cut.position
                   WHERE journal.run_id = cut.run_id AND NOT is_sample LIMIT ?"""

        def drop() -> bool:
            if self._database.write(f"DELETE FROM journal WHERE position IN ({batch})", _CUT_AT_ONCE) == _CUT_AT_ONCE:
                return True
            self._database.write("DELETE FROM journal_cuts")
            return False

        return self._database.freeing(drop)

    def future(self, request_id: str) -> StoredFuture | None:
        return self._database.row(StoredFuture, "SELECT * FROM futures WHERE request_id = ?", request_id)

    def known(self, request_ids: list[str]) -> list[str]:
        """Those that have a future."""
        sql = "SELECT request_id FROM futures WHERE request_id IN (SELECT value FROM json_each(?))"
        return self._database.column(sql, msgspec.json.encode(request_ids).decode())

    def set_outcomes(self, ended: Iterable[tuple[Entry, Outcome]]) -> None:
        """A sample's records are stored apart, since they outlive its result."""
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

    def drop_run(self, run: Run) -> None:
        sql = "DELETE FROM journal WHERE session_id = ? AND run_id = ? AND NOT is_sample"
        self._database.write(sql, run.session_id, run.id)

    def bytes_of_run(self, run: Run) -> int:
        sql = "SELECT sum(length(request)) FROM journal WHERE session_id = ? AND run_id = ? AND NOT is_sample"
        return int(self._database.value(sql, run.session_id, run.id) or 0)

    def drop_session(self, session_id: str) -> None:
        with self._database.transaction():
            self._database.write("DELETE FROM futures WHERE session_id = ?", session_id)
            self._database.write("DELETE FROM journal WHERE session_id = ?", session_id)
            self.sampling_records.drop_session(session_id)


def _images_of(request: Request) -> Images | None:
    return request.images if isinstance(request, ForwardBackward | Sample) else None


def _with_files(request: Request, files: dict[str, bytes]) -> Request:
    if isinstance(request, ForwardBackward | Sample) and request.images:
        return replace(request, images=replace(request.images, files=files))
    return request
