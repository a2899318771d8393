"""OpenAI's Responses API, translated to and from the conversations of `api/chat/`."""
