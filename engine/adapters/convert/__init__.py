"""Imports and merges adapters. It needs torch, so the server runs it in a process of its own."""
