-- Format 3, as a new database gets it. An older one gets there through migrations/, to the same tables.
-- Times are seconds since 1970. No row says where the data folder lies, so it can be moved.

-- What each name in a `base_model` column stands for. Names with one fingerprint are one model. A name has no row until
-- a model opens the folder under it, and that model is then taken to be the one that its runs were trained on.
CREATE TABLE base_models (
    name TEXT PRIMARY KEY,
    fingerprint TEXT NOT NULL,  -- of the weights as published, whatever they are served in
    repository TEXT,  -- on the Hub, and
    revision TEXT,  -- the commit that it is pinned to; neither for a local folder
    digest TEXT,  -- of every byte of the weights, where the fingerprint samples them, and
    file_stats TEXT  -- a hash of the files' paths, sizes and times when they were read for it
) WITHOUT ROWID;

-- Finished folders under weights/. One that no other table names is deleted.
CREATE TABLE folders (
    name TEXT PRIMARY KEY,
    checksum TEXT NOT NULL,
    size_bytes INTEGER NOT NULL,
    owner TEXT NOT NULL,  -- whose quota it counts against: the last to save or copy it
    is_snapshot INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;

-- The sums of `folders`. Every request is checked against its owner's quota, and must not add them up again.
CREATE TABLE folder_totals (
    owner TEXT NOT NULL,
    is_snapshot INTEGER NOT NULL,
    size_bytes INTEGER NOT NULL,
    PRIMARY KEY (owner, is_snapshot)
) WITHOUT ROWID;
CREATE TRIGGER folder_added AFTER INSERT ON folders BEGIN
    INSERT INTO folder_totals VALUES (NEW.owner, NEW.is_snapshot, NEW.size_bytes)
    ON CONFLICT DO UPDATE SET size_bytes = size_bytes + NEW.size_bytes;
END;
CREATE TRIGGER folder_removed AFTER DELETE ON folders BEGIN
    UPDATE folder_totals SET size_bytes = size_bytes - OLD.size_bytes
    WHERE owner = OLD.owner AND is_snapshot = OLD.is_snapshot;
END;
CREATE TRIGGER folder_changed AFTER UPDATE ON folders BEGIN
    UPDATE folder_totals SET size_bytes = size_bytes - OLD.size_bytes
    WHERE owner = OLD.owner AND is_snapshot = OLD.is_snapshot;
    INSERT INTO folder_totals VALUES (NEW.owner, NEW.is_snapshot, NEW.size_bytes)
    ON CONFLICT DO UPDATE SET size_bytes = size_bytes + NEW.size_bytes;
END;

CREATE TABLE sessions (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    created_at REAL NOT NULL,
    heard_at REAL NOT NULL,
    tags JSON TEXT NOT NULL,
    user_metadata JSON TEXT,
    project_id TEXT,
    display_name TEXT,
    finish_reason TEXT,
    finish_detail TEXT
);
CREATE INDEX sessions_by_owner ON sessions (owner, created_at);
CREATE INDEX sessions_unfinished ON sessions (id) WHERE finish_reason IS NULL;

CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    session_id TEXT,
    owner TEXT NOT NULL,
    base_model TEXT NOT NULL,
    spec JSON TEXT NOT NULL,
    user_metadata JSON TEXT,
    project_id TEXT,
    created_at REAL NOT NULL,
    last_request_at REAL NOT NULL,
    last_seq INTEGER NOT NULL,
    closed INTEGER NOT NULL,
    snapshot TEXT,  -- a folder
    inflight_version TEXT,
    optimizer TEXT NOT NULL DEFAULT 'adamw',  -- or 'dimuon': whose state its snapshot and checkpoints hold
    close_reason TEXT,  -- to tell its client, if an admin stopped it
    accumulation JSON TEXT  -- whether its unstepped gradient is made of whole batches, as in records/accumulation.py
);
CREATE INDEX runs_by_owner ON runs (owner, created_at);
CREATE INDEX runs_by_session ON runs (session_id);
CREATE INDEX runs_by_snapshot ON runs (snapshot) WHERE snapshot IS NOT NULL;
CREATE INDEX runs_unclosed ON runs (id) WHERE NOT closed;

CREATE TABLE checkpoints (
    run_id TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    folder TEXT NOT NULL,
    created_at REAL NOT NULL,
    expires_at REAL,
    public INTEGER NOT NULL,
    user_metadata JSON TEXT,
    recipients JSON TEXT,  -- the age keys that its downloads are encrypted to
    used_at REAL,  -- when it was last read, up to a minute behind; null if never
    PRIMARY KEY (run_id, kind, name)
);
CREATE INDEX checkpoints_by_expiry ON checkpoints (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX checkpoints_by_folder ON checkpoints (folder);

CREATE TABLE samplers (
    id TEXT PRIMARY KEY,
    session_id TEXT NOT NULL,
    owner TEXT NOT NULL,
    base_model TEXT NOT NULL,
    run_id TEXT,  -- none for the base model
    model_path TEXT,  -- of a checkpoint, and
    folder TEXT,  -- its folder, until the checkpoint is deleted or the session ends
    version TEXT,  -- or the id of an unnamed version
    inflight INTEGER NOT NULL
);
CREATE INDEX samplers_by_session ON samplers (session_id);
CREATE INDEX samplers_by_folder ON samplers (folder) WHERE folder IS NOT NULL;
CREATE INDEX samplers_by_path ON samplers (model_path, folder) WHERE folder IS NOT NULL;

-- Requests that are pending, and those that changed a run since its snapshot. `request` is a msgpack record.
CREATE TABLE journal (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    request_id TEXT NOT NULL,
    session_id TEXT NOT NULL,
    run_id TEXT,  -- the run that it trains, or whose weights it samples
    is_sample INTEGER NOT NULL,
    tokens INTEGER NOT NULL,
    folder TEXT,  -- that it loads or samples
    version TEXT,  -- the unnamed version that it publishes or samples
    request BLOB NOT NULL
);
CREATE INDEX journal_by_session ON journal (session_id);
CREATE INDEX journal_by_folder ON journal (folder, run_id) WHERE folder IS NOT NULL;

-- A run's snapshot holds its journal up to this position. Those requests are deleted in batches, and then this row.
CREATE TABLE journal_cuts (
    run_id TEXT PRIMARY KEY,
    position INTEGER NOT NULL
) WITHOUT ROWID;

-- `outcome` is a msgpack record, and null while the request is pending.
CREATE TABLE futures (
    request_id TEXT PRIMARY KEY,
    session_id TEXT NOT NULL,
    note BLOB,  -- what the API needs to word the outcome
    outcome BLOB
);
CREATE INDEX futures_by_session ON futures (session_id);

-- The images of journaled requests, as they were sent. A request names them by hash, so a group's image is kept once.
-- Users share none. One that no request in the journal names is deleted.
CREATE TABLE images (
    owner TEXT NOT NULL,
    sha256 TEXT NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (owner, sha256)
);

-- Which request names which image.
CREATE TABLE journal_images (
    position INTEGER NOT NULL,
    owner TEXT NOT NULL,
    sha256 TEXT NOT NULL,
    PRIMARY KEY (position, sha256)
) WITHOUT ROWID;
CREATE INDEX journal_images_by_image ON journal_images (owner, sha256);
CREATE TRIGGER request_dropped AFTER DELETE ON journal BEGIN
    DELETE FROM journal_images WHERE position = OLD.position;
END;
CREATE TRIGGER image_released AFTER DELETE ON journal_images
WHEN NOT EXISTS (SELECT 1 FROM journal_images WHERE owner = OLD.owner AND sha256 = OLD.sha256) BEGIN
    DELETE FROM images WHERE owner = OLD.owner AND sha256 = OLD.sha256;
END;

-- What a sampler recorded of one sequence, for a loss to use. A training request is journaled with the values that it
-- takes from here, so that its replay outlives them.
CREATE TABLE sampling_records (
    sequence_id TEXT PRIMARY KEY,
    session_id TEXT NOT NULL,
    used_at REAL NOT NULL,  -- it expires a day later
    record BLOB NOT NULL  -- msgpack
);
CREATE INDEX sampling_records_by_session ON sampling_records (session_id);
CREATE INDEX sampling_records_by_use ON sampling_records (used_at);

-- Weights on their way in. Their files lie under uploads/ID/ until they have become a checkpoint.
CREATE TABLE uploads (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    base_model TEXT NOT NULL,
    spec JSON TEXT,  -- as the client declared it; null if only the files say
    project_id TEXT,
    expires_at REAL NOT NULL,
    size_bytes INTEGER NOT NULL,  -- of its files, for the owner's quota
    checkpoint_path TEXT  -- once finished, so that finishing again gives the same one
);

-- Work done, which outlives the sessions and runs that it names. Kept by the hour, as the SDK asks for it.
CREATE TABLE usage (
    hour INTEGER NOT NULL,  -- the time at which it starts
    owner TEXT NOT NULL,  -- who asked for the work
    base_model TEXT NOT NULL,
    session_id TEXT NOT NULL,  -- '' without a session
    run_id TEXT NOT NULL,  -- the run that was trained or sampled; '' for the base model
    trained_tokens INTEGER NOT NULL DEFAULT 0,
    prefilled_tokens INTEGER NOT NULL DEFAULT 0,  -- of prompts: those that were computed, and
    cached_tokens INTEGER NOT NULL DEFAULT 0,  -- those that were not
    sampled_tokens INTEGER NOT NULL DEFAULT 0,
    saved_checkpoints INTEGER NOT NULL DEFAULT 0,
    device_s REAL NOT NULL DEFAULT 0,
    PRIMARY KEY (hour, owner, base_model, session_id, run_id)
) WITHOUT ROWID;

-- The most that a user had stored in each hour. What is stored now is summed from the things themselves: folders,
-- uploads and images by their owner, and requests, outcomes and sampling records by their session's.
CREATE TABLE disk_usage (
    hour INTEGER NOT NULL,
    owner TEXT NOT NULL,
    size_bytes INTEGER NOT NULL,
    PRIMARY KEY (hour, owner)
) WITHOUT ROWID;

-- The last runtime that each model published.
CREATE TABLE runtimes (
    model TEXT PRIMARY KEY,  -- its served name; '' for the server's first model, whichever that is
    epoch INTEGER NOT NULL,
    proxy_url TEXT  -- while it is live
) WITHOUT ROWID;

-- One row, which each of the server's commits changes. The redo log's records that carry this stamp are to be replayed.
CREATE TABLE redo_stamp (
    stamp INTEGER NOT NULL
);

-- One row.
CREATE TABLE secrets (
    signing_key BLOB NOT NULL
);

INSERT INTO runtimes VALUES ('', 0, NULL);
INSERT INTO secrets VALUES (randomblob(32));
INSERT INTO redo_stamp VALUES (0);
