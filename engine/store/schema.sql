-- This is format 3, as a new database gets it. An older one reaches the same tables through migrations/.
-- Times are seconds since 1970. No row says where the data folder lies, so it can be moved.

-- This table says what each name in a `base_model` column stands for. Names with one fingerprint are one model.
-- A name has no row until a model opens the folder under it, and that model is then taken to be the one that its runs
-- were trained on.
CREATE TABLE base_models (
    name TEXT PRIMARY KEY,
    -- This hashes samples of the weights as they were published, whatever dtype they are served in.
    fingerprint TEXT NOT NULL,
    -- These name the model on the Hub and the commit that it is pinned to. Both are null for a local folder.
    repository TEXT,
    revision TEXT,
    -- This hashes every byte of the weights, once they have been read.
    digest TEXT,
    -- This hashes the files' paths, sizes and times at that reading, and so tells whether they have been touched since.
    file_stats TEXT
) WITHOUT ROWID;

-- Each finished folder under weights/ has a row. A folder that no other table names is deleted.
CREATE TABLE folders (
    name TEXT PRIMARY KEY,
    checksum TEXT NOT NULL,
    size_bytes INTEGER NOT NULL,
    -- The folder counts against the quota of the last user to save or copy it.
    owner TEXT NOT NULL,
    is_snapshot INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;

-- Triggers keep the sums of `folders` here, because every request is checked against its owner's quota.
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
    -- This names a folder.
    snapshot TEXT,
    inflight_version TEXT,
    -- This is 'adamw' or 'dimuon'. The run's snapshot and checkpoints hold that optimizer's state.
    optimizer TEXT NOT NULL DEFAULT 'adamw',
    -- The run's client is told this, if an admin stopped the run.
    close_reason TEXT,
    -- This says whether the gradient since the last step is made of whole batches. See records/accumulation.py.
    accumulation JSON TEXT
);
CREATE INDEX runs_by_owner ON runs (owner, created_at);
CREATE INDEX runs_by_session ON runs (session_id);
CREATE INDEX runs_by_snapshot ON runs (snapshot) WHERE snapshot IS NOT NULL;
CREATE INDEX runs_unclosed ON runs (id) WHERE NOT closed;

-- A run has a row here from its first step, load or snapshot.
CREATE TABLE histories (
    id INTEGER PRIMARY KEY,
    -- This is null once the run has been deleted. Its steps are then deleted in batches, and then this row.
    run_id TEXT UNIQUE,
    -- This is the path of the last checkpoint that the run loaded before its first step.
    started_from TEXT,
    -- Divergence is measured against this, the run's first cross-entropy.
    first_loss REAL,
    -- The snapshot holds the journal through this position, and its gradient is that of batches with these totals.
    snapshot_position INTEGER NOT NULL DEFAULT 0,
    snapshot_totals BLOB
);
CREATE TRIGGER run_deleted AFTER DELETE ON runs BEGIN
    UPDATE histories SET run_id = NULL WHERE run_id = OLD.id;
END;

-- Each row is one optimizer step. records/history.py explains the columns from `step` on.
CREATE TABLE steps (
    history INTEGER NOT NULL,
    -- Its request had this position in the journal.
    position INTEGER NOT NULL,
    step INTEGER NOT NULL,
    loss REAL,
    learning_rate REAL NOT NULL,
    grad_norm REAL,
    tokens INTEGER NOT NULL,
    time REAL NOT NULL,
    duration_s REAL,
    sampler_gap REAL,
    skipped INTEGER NOT NULL,
    diverged INTEGER NOT NULL,
    PRIMARY KEY (history, step)
) WITHOUT ROWID;

CREATE TABLE checkpoints (
    run_id TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    folder TEXT NOT NULL,
    created_at REAL NOT NULL,
    expires_at REAL,
    public INTEGER NOT NULL,
    user_metadata JSON TEXT,
    -- Its downloads are encrypted to these age keys.
    recipients JSON TEXT,
    -- This is when it was last read, up to a minute behind, and null if it never was.
    used_at REAL,
    -- It was saved after this step of its run's history. It is null if the history had no step by then.
    step INTEGER,
    PRIMARY KEY (run_id, kind, name)
);
CREATE INDEX checkpoints_by_expiry ON checkpoints (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX checkpoints_by_folder ON checkpoints (folder);

CREATE TABLE samplers (
    id TEXT PRIMARY KEY,
    session_id TEXT NOT NULL,
    owner TEXT NOT NULL,
    base_model TEXT NOT NULL,
    -- This is null for a sampler of the base model.
    run_id TEXT,
    -- A sampler of a checkpoint has its path, and its folder until the checkpoint is deleted or the session ends.
    model_path TEXT,
    folder TEXT,
    -- A sampler of an unnamed version has its id instead.
    version TEXT,
    inflight INTEGER NOT NULL
);
CREATE INDEX samplers_by_session ON samplers (session_id);
CREATE INDEX samplers_by_folder ON samplers (folder) WHERE folder IS NOT NULL;
CREATE INDEX samplers_by_path ON samplers (model_path, folder) WHERE folder IS NOT NULL;

-- The journal holds pending requests, and those that changed a run since its snapshot. `request` is a msgpack record.
CREATE TABLE journal (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    request_id TEXT NOT NULL,
    session_id TEXT NOT NULL,
    -- The request trains this run, or samples its weights.
    run_id TEXT,
    is_sample INTEGER NOT NULL,
    tokens INTEGER NOT NULL,
    -- The request loads or samples this folder.
    folder TEXT,
    -- The request publishes or samples this unnamed version.
    version TEXT,
    request BLOB NOT NULL
);
CREATE INDEX journal_by_session ON journal (session_id);
CREATE INDEX journal_by_folder ON journal (folder, run_id) WHERE folder IS NOT NULL;

-- A run's journal is not needed up to this position, because its snapshot holds those requests or it has been closed.
-- The requests are deleted in batches, and then this row.
CREATE TABLE journal_cuts (
    run_id TEXT PRIMARY KEY,
    position INTEGER NOT NULL
) WITHOUT ROWID;

-- `outcome` is a msgpack record, and null while the request is pending.
CREATE TABLE futures (
    request_id TEXT PRIMARY KEY,
    session_id TEXT NOT NULL,
    -- The API needs this to word the outcome.
    note BLOB,
    outcome BLOB
);
CREATE INDEX futures_by_session ON futures (session_id);

-- Journaled requests' images are kept as they were sent. A request names them by hash, so each is kept only once.
-- Users share none. One that no request in the journal names is deleted.
CREATE TABLE images (
    owner TEXT NOT NULL,
    sha256 TEXT NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (owner, sha256)
);

-- Each row says that one request names one image.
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

-- Each row holds what a sampler recorded of one sequence, for a loss to use, as a msgpack record. A training request is
-- journaled with the values that it takes from here, so that its replay outlives them.
CREATE TABLE sampling_records (
    sequence_id TEXT PRIMARY KEY,
    -- A rollout's record has 'direct:' and its owner here, and any session of that owner may use it.
    session_id TEXT NOT NULL,
    -- The record expires a day after this.
    used_at REAL NOT NULL,
    record BLOB NOT NULL
);
CREATE INDEX sampling_records_by_session ON sampling_records (session_id);
CREATE INDEX sampling_records_by_use ON sampling_records (used_at);

-- These are the replies of the Responses API that were stored for later requests.
CREATE TABLE responses (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    -- This is null unless the response was made under a rollout's URL.
    rollout_id TEXT,
    expires_at REAL NOT NULL,
    -- This counts the bytes that have been stored in the response's budget, up to and including its own.
    end_offset INTEGER NOT NULL,
    -- This is JSON, compressed with Zstandard: the whole conversation's items under `input`, and the `response`.
    record BLOB NOT NULL
);
CREATE INDEX responses_by_budget ON responses (owner, rollout_id IS NULL, end_offset);
CREATE INDEX responses_by_rollout ON responses (rollout_id) WHERE rollout_id IS NOT NULL;
CREATE INDEX responses_by_expiry ON responses (expires_at);

-- A rollout is one episode of an agent. Its weights are those of the sampler whose id and session id are its own id.
CREATE TABLE rollouts (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    -- These settings win over the agent's.
    sampling_params JSON TEXT NOT NULL,
    record_stability_info INTEGER NOT NULL,
    keep_reasoning INTEGER NOT NULL,
    metadata JSON TEXT NOT NULL,
    created_at REAL NOT NULL,
    -- The rollout expires some time after its last call.
    used_at REAL NOT NULL,
    -- These count its calls, and the tokens of all its sequences.
    calls INTEGER NOT NULL,
    tokens INTEGER NOT NULL
);
CREATE INDEX rollouts_by_owner ON rollouts (owner);
CREATE INDEX rollouts_by_use ON rollouts (used_at);
CREATE INDEX samplers_of_rollouts ON samplers (run_id, version) WHERE id = session_id;

-- Each row is one sampled reply. A rollout numbers them from 0.
CREATE TABLE rollout_calls (
    rollout_id TEXT NOT NULL,
    number INTEGER NOT NULL,
    owner TEXT NOT NULL,
    -- The prompt begins with the prompt and the reply of this call. It is null if the call starts a sequence.
    parent INTEGER,
    -- This hashes the meaning of the call's messages, and `attempt` counts the calls that have had them.
    messages_key TEXT NOT NULL,
    attempt INTEGER NOT NULL,
    -- These hash the meaning of the messages with the reply, and the reply's reasoning.
    reply_key TEXT NOT NULL,
    reasoning_key TEXT NOT NULL,
    -- This says whether the prompt or the reply holds any reasoning.
    has_reasoning INTEGER NOT NULL,
    -- This is set once the reply has been sent. A retry of the call replaces a reply that never was.
    is_answered INTEGER NOT NULL,
    -- `tokens` are the int32 ids that the call added to its parent's. The other two are in records/rollouts.py.
    images BLOB,
    tokens BLOB NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (rollout_id, number)
);
CREATE INDEX rollout_calls_by_messages ON rollout_calls (rollout_id, messages_key);
CREATE INDEX rollout_calls_by_reply ON rollout_calls (rollout_id, reply_key);

-- A rollout keeps each of its images once, as it was sent.
CREATE TABLE rollout_images (
    rollout_id TEXT NOT NULL,
    sha256 TEXT NOT NULL,
    owner TEXT NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (rollout_id, sha256)
);
CREATE TRIGGER rollout_deleted AFTER DELETE ON rollouts BEGIN
    DELETE FROM rollout_calls WHERE rollout_id = OLD.id;
    DELETE FROM rollout_images WHERE rollout_id = OLD.id;
    DELETE FROM responses WHERE rollout_id = OLD.id;
    DELETE FROM samplers WHERE id = OLD.id;
END;

-- Uploads are weights on their way in. Their files lie under uploads/ID/ until they have become a checkpoint.
CREATE TABLE uploads (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    base_model TEXT NOT NULL,
    -- This is the spec that the client declared, or null if only the files give it.
    spec JSON TEXT,
    project_id TEXT,
    expires_at REAL NOT NULL,
    -- The size of its files counts against the owner's quota.
    size_bytes INTEGER NOT NULL,
    -- This is set when the upload is finished, so that finishing it again gives the same checkpoint.
    checkpoint_path TEXT
);

-- Usage outlives the sessions and runs that it names. It is kept by the hour, as the SDK asks for it.
CREATE TABLE usage (
    -- This is the time at which the hour starts.
    hour INTEGER NOT NULL,
    -- This user asked for the work.
    owner TEXT NOT NULL,
    base_model TEXT NOT NULL,
    -- This is '' for a request without a session.
    session_id TEXT NOT NULL,
    -- This run was trained or sampled. It is '' for the base model.
    run_id TEXT NOT NULL,
    trained_tokens INTEGER NOT NULL DEFAULT 0,
    -- A prompt's tokens count as prefilled if they were computed, and otherwise as cached.
    prefilled_tokens INTEGER NOT NULL DEFAULT 0,
    cached_tokens INTEGER NOT NULL DEFAULT 0,
    sampled_tokens INTEGER NOT NULL DEFAULT 0,
    saved_checkpoints INTEGER NOT NULL DEFAULT 0,
    device_s REAL NOT NULL DEFAULT 0,
    PRIMARY KEY (hour, owner, base_model, session_id, run_id)
) WITHOUT ROWID;

-- Each row is the most that a user had stored in one hour. What is stored now is summed from the things themselves:
-- folders, uploads and images by their owner, and requests, outcomes and sampling records by their session's.
CREATE TABLE disk_usage (
    hour INTEGER NOT NULL,
    owner TEXT NOT NULL,
    size_bytes INTEGER NOT NULL,
    PRIMARY KEY (hour, owner)
) WITHOUT ROWID;

-- Each row describes the last runtime that one model published.
CREATE TABLE runtimes (
    -- This is the model's served name, or '' for the server's first model, whichever that is.
    model TEXT PRIMARY KEY,
    epoch INTEGER NOT NULL,
    -- This is null unless the runtime is live.
    proxy_url TEXT
) WITHOUT ROWID;

-- Each of the server's commits changes this table's one row. The redo log's records with this stamp are to be replayed.
CREATE TABLE redo_stamp (
    stamp INTEGER NOT NULL
);

-- This table has one row.
CREATE TABLE secrets (
    signing_key BLOB NOT NULL
);

INSERT INTO runtimes VALUES ('', 0, NULL);
INSERT INTO secrets VALUES (randomblob(32));
INSERT INTO redo_stamp VALUES (0);
