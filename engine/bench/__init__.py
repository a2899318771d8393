"""`warmloop bench` and `warmloop chaos`, which drive a real server through the SDK."""
