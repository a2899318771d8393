"""Tiny models with published chat templates, and a client that plays both the trainer and the agent of a rollout."""

import json

from tests.published_templates import published_template
from tests.tiny import save_qwen3_5, save_tiny_model

QWEN_TOKENS = {0: "<|im_start|>", 2: "<think>", 3: "</think>", 4: "<tool_call>", 5: "</tool_call>"}
QWEN_TOKENS |= {11: "<|image_pad|>", 13: "<|vision_start|>", 14: "<|vision_end|>"}
HARMONY_TOKENS = dict(enumerate(["<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>", "<|return|>"]))

_WORD = {"type": "object", "properties": {"word": {"enum": ["cat", "dog", "été"]}}, "required": ["word"]}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": _WORD | {"additionalProperties": False}}}]


def save_qwen(folder):
    model = save_qwen3_5(folder, max_position_embeddings=4096)
    return _with_template(model, "qwen3_5_think", "<|im_end|>", QWEN_TOKENS)


def save_harmony(folder):
    return _with_template(save_tiny_model(folder, max_position_embeddings=4096), "gptoss", "<|call|>", HARMONY_TOKENS)


def _with_template(model, name, stop_token, spares):
    names = {"<|end|>": stop_token} | {f"<|spare{spare}|>": token for spare, token in spares.items()}
    for file in model.glob("tokenizer*.json"):
        text = file.read_text()
        for old, new in names.items():
            text = text.replace(old, new)
        file.write_text(text)
    (model / "chat_template.jinja").write_text(published_template(name))
    return model


def token_id(server, token):
    with open(f"{server.model}/tokenizer.json") as file:
        return next(each["id"] for each in json.load(file)["added_tokens"] if each["content"] == token)


def user(content):
    return {"role": "user", "content": content}


class Episode:
    """A rollout as an agent meets it. It is seeded, or a rare draw such as an early end would fail a test by chance."""

    def __init__(self, server, model=None, **options):
        self.server = server
        options["sampling_params"] = {"seed": 0} | options.get("sampling_params", {})
        opened = server.http.post("/api/v1/rollouts", json={"model": model or "tiny", **options})
        assert opened.is_success, opened.text
        self.id, self.base_url = opened.json()["id"], opened.json()["base_url"]

    def post(self, path, body):
        """Sends what an agent would: some other provider's key and model."""
        body = {"model": "gpt-5"} | body
        return self.server.http.post(f"{self.base_url}/v1{path}", json=body, headers={"X-API-Key": "sk-other"})

    def chat(self, messages, **fields):
        """Returns the reply's message, its prompt's tokens and its own tokens."""
        body = {"messages": messages, "max_tokens": 6, "return_token_ids": True} | fields
        reply = self.post("/chat/completions", body)
        assert reply.is_success, reply.text
        [choice] = reply.json()["choices"]
        return choice["message"], reply.json()["prompt_token_ids"], choice["token_ids"]

    def read(self, **query):
        return self.server.http.get(f"/api/v1/rollouts/{self.id}", params=query).raise_for_status().json()

    def delete(self):
        self.server.http.delete(f"/api/v1/rollouts/{self.id}").raise_for_status()
