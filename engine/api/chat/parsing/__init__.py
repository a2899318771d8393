"""Reads a reply's text as reasoning, content and tool calls, in the format of the model that wrote it."""
