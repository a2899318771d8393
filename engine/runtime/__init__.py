"""Starts runtimes, which are the worker and vLLM processes on this machine or on Ray, and links the server to them."""
