-- Format 1 to 2. schema.sql explains the tables. The journal and results, which can be large, are not copied.

ALTER TABLE runs ADD COLUMN optimizer TEXT NOT NULL DEFAULT 'adamw';
ALTER TABLE runs ADD COLUMN close_reason TEXT;
ALTER TABLE checkpoints ADD COLUMN recipients JSON TEXT;

CREATE TABLE base_models (
    name TEXT PRIMARY KEY,
    fingerprint TEXT NOT NULL,
    repository TEXT,
    revision TEXT
) WITHOUT ROWID;

CREATE TABLE images (
    owner TEXT NOT NULL,
    sha256 TEXT NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (owner, sha256)
);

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

CREATE TABLE sampling_records (
    sequence_id TEXT PRIMARY KEY,
    session_id TEXT NOT NULL,
    used_at REAL NOT NULL,
    record BLOB NOT NULL
);
CREATE INDEX sampling_records_by_session ON sampling_records (session_id);
CREATE INDEX sampling_records_by_use ON sampling_records (used_at);

CREATE TABLE uploads (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    base_model TEXT NOT NULL,
    spec JSON TEXT,
    project_id TEXT,
    expires_at REAL NOT NULL,
    size_bytes INTEGER NOT NULL,
    checkpoint_path TEXT
);

CREATE TABLE usage (
    hour INTEGER NOT NULL,
    owner TEXT NOT NULL,
    base_model TEXT NOT NULL,
    session_id TEXT NOT NULL,
    run_id TEXT NOT NULL,
    trained_tokens INTEGER NOT NULL DEFAULT 0,
    prefilled_tokens INTEGER NOT NULL DEFAULT 0,
    cached_tokens INTEGER NOT NULL DEFAULT 0,
    sampled_tokens INTEGER NOT NULL DEFAULT 0,
    saved_checkpoints INTEGER NOT NULL DEFAULT 0,
    device_s REAL NOT NULL DEFAULT 0,
    PRIMARY KEY (hour, owner, base_model, session_id, run_id)
) WITHOUT ROWID;

CREATE TABLE disk_usage (
    hour INTEGER NOT NULL,
    owner TEXT NOT NULL,
    size_bytes INTEGER NOT NULL,
    PRIMARY KEY (hour, owner)
) WITHOUT ROWID;

CREATE TABLE runtimes (
    model TEXT PRIMARY KEY,
    epoch INTEGER NOT NULL,
    proxy_url TEXT
) WITHOUT ROWID;

CREATE TABLE secrets (
    signing_key BLOB NOT NULL
);

INSERT INTO runtimes SELECT '', epoch, proxy_url FROM runtime;
INSERT INTO secrets SELECT signing_key FROM runtime;
DROP TABLE runtime;
