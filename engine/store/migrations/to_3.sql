-- Format 2 to 3. schema.sql explains the tables. The journal and results, which can be large, are not copied.

CREATE INDEX runs_unclosed ON runs (id) WHERE NOT closed;
CREATE INDEX checkpoints_by_folder ON checkpoints (folder);

CREATE INDEX sessions_unfinished ON sessions (id) WHERE finish_reason IS NULL;
CREATE INDEX runs_by_snapshot ON runs (snapshot) WHERE snapshot IS NOT NULL;
CREATE INDEX samplers_by_folder ON samplers (folder) WHERE folder IS NOT NULL;
ALTER TABLE checkpoints ADD COLUMN used_at REAL;

ALTER TABLE folders ADD COLUMN is_snapshot INTEGER NOT NULL DEFAULT 0;
UPDATE folders SET is_snapshot = true WHERE name IN (SELECT snapshot FROM runs);
DROP INDEX folders_by_owner;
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
INSERT INTO folder_totals SELECT owner, is_snapshot, sum(size_bytes) FROM folders GROUP BY 1, 2;

ALTER TABLE runs ADD COLUMN accumulation JSON TEXT;

CREATE TABLE redo_stamp (
    stamp INTEGER NOT NULL
);
INSERT INTO redo_stamp VALUES (0);

ALTER TABLE base_models ADD COLUMN digest TEXT;
ALTER TABLE base_models ADD COLUMN file_stats TEXT;

CREATE TABLE journal_cuts (
    run_id TEXT PRIMARY KEY,
    position INTEGER NOT NULL
) WITHOUT ROWID;

CREATE TABLE responses (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    rollout_id TEXT,
    expires_at REAL NOT NULL,
    end_offset INTEGER NOT NULL,
    record BLOB NOT NULL
);
CREATE INDEX responses_by_budget ON responses (owner, rollout_id IS NULL, end_offset);
CREATE INDEX responses_by_rollout ON responses (rollout_id) WHERE rollout_id IS NOT NULL;
CREATE INDEX responses_by_expiry ON responses (expires_at);

CREATE TABLE rollouts (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    sampling_params JSON TEXT NOT NULL,
    record_stability_info INTEGER NOT NULL,
    keep_reasoning INTEGER NOT NULL,
    metadata JSON TEXT NOT NULL,
    created_at REAL NOT NULL,
    used_at REAL NOT NULL,
    calls INTEGER NOT NULL,
    tokens INTEGER NOT NULL
);
CREATE INDEX rollouts_by_owner ON rollouts (owner);
CREATE INDEX rollouts_by_use ON rollouts (used_at);
CREATE INDEX samplers_of_rollouts ON samplers (run_id, version) WHERE id = session_id;

CREATE TABLE rollout_calls (
    rollout_id TEXT NOT NULL,
    number INTEGER NOT NULL,
    owner TEXT NOT NULL,
    parent INTEGER,
    messages_key TEXT NOT NULL,
    attempt INTEGER NOT NULL,
    reply_key TEXT NOT NULL,
    reasoning_key TEXT NOT NULL,
    has_reasoning INTEGER NOT NULL,
    is_answered INTEGER NOT NULL,
    images BLOB,
    tokens BLOB NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (rollout_id, number)
);
CREATE INDEX rollout_calls_by_messages ON rollout_calls (rollout_id, messages_key);
CREATE INDEX rollout_calls_by_reply ON rollout_calls (rollout_id, reply_key);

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

ALTER TABLE checkpoints ADD COLUMN step INTEGER;

CREATE TABLE histories (
    id INTEGER PRIMARY KEY,
    run_id TEXT UNIQUE,
    started_from TEXT,
    first_loss REAL,
    snapshot_position INTEGER NOT NULL DEFAULT 0,
    snapshot_totals BLOB
);
CREATE TRIGGER run_deleted AFTER DELETE ON runs BEGIN
    UPDATE histories SET run_id = NULL WHERE run_id = OLD.id;
END;

CREATE TABLE steps (
    history INTEGER NOT NULL,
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
