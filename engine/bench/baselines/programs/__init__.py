"""Programs that run in a baseline's own Python environment, and so import nothing of warmloop's.

Each gets a connection's file descriptor as its argument. It reads its settings from that, and answers once it is ready.
Then it answers each request with the seconds that the work took, until the connection closes.
"""
