"""This folder holds one run's lane, with its journal, snapshots, replay and history."""
