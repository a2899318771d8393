"""Renders a conversation with a model's chat template, after fitting it to what that template can show."""
