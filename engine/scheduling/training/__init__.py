"""One run's lane, with its journal, snapshots and replay."""
