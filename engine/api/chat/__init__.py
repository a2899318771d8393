"""Conversations, their prompts and their replies, in no wire format. Each chat protocol translates to these."""
