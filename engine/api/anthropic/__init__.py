"""Anthropic's Messages API, translated to and from the conversations of `api/chat/`."""
