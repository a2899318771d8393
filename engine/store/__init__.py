"""The store is the data folder: one SQLite database, and the folders of weights that its rows refer to."""

from engine.store.checkpoints import Checkpoint
from engine.store.database import Page
from engine.store.runs import Run
from engine.store.samplers import StoredSampler
from engine.store.sessions import Session
from engine.store.store import Store

__all__ = ["Checkpoint", "Page", "Run", "Session", "Store", "StoredSampler"]
