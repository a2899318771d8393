-- Format 2 to 3. schema.sql explains the tables. The journal and results, which can be large, are not copied.

CREATE INDEX runs_unclosed ON runs (id) WHERE NOT closed;
CREATE INDEX checkpoints_by_folder ON checkpoints (folder);
