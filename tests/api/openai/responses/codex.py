"""Requests of the shapes that Codex sends, as its source and other servers' bug reports show them."""

PATCH_GRAMMAR = 'start: "*** Begin Patch" /(.|\\n)*/ "*** End Patch"'
SHELL = {
    "type": "function",
    "name": "exec_command",
    "description": "Runs a command.",
    "strict": False,
    "parameters": {"type": "object", "properties": {"cmd": {"type": "string"}}, "additionalProperties": False},
}
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": PATCH_GRAMMAR},
}
NOTES = {
    "type": "namespace",
    "name": "mcp__notes__",
    "description": "The team's notes.",
    "tools": [{"type": "function", "name": "find", "description": "Finds one.", "strict": False, "parameters": {}}],
}


def said(role, *texts):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text} for text in texts]}


def request(items, **fields):
    return {
        "model": "tiny",
        "instructions": "You write code.",
        "input": items,
        "tools": [SHELL, PATCH, NOTES],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"summary": "auto"},
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a-thread",
        "text": {"verbosity": "low"},
        "client_metadata": {"x-codex-installation-id": "an-installation"},
    } | fields


def kept(item):
    """Returns an output item as Codex sends it back, without the fields that its own types lack."""
    item = {name: value for name, value in item.items() if name not in ("id", "status")}
    if item["type"] == "message":
        return said("assistant", *(part["text"] for part in item["content"]))
    return item | {"content": None} if item["type"] == "reasoning" else item


EPISODE = [
    said("developer", "Stay in the sandbox.", "Ask first."),
    said("user", "The folder is /src."),
    said("user", "Fix the bug."),
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "I must look."}]},
    said("assistant", "Looking now.") | {"phase": "commentary"},
    {"type": "function_call", "name": "exec_command", "arguments": '{"cmd":"ls"}', "call_id": "call_1"},
    {"type": "function_call", "name": "find", "namespace": "mcp__notes__", "arguments": "", "call_id": "call_2"},
    {"type": "function_call_output", "call_id": "call_1", "output": "main.py"},
    {"type": "function_call_output", "call_id": "call_2", "output": [{"type": "input_text", "text": "No notes."}]},
    {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAA-of-another-provider"},
    {"type": "custom_tool_call", "status": "completed", "name": "apply_patch", "input": "-a\n+b", "call_id": "call_3"},
    {"type": "custom_tool_call_output", "call_id": "call_3", "output": "Patched."},
    said("developer", "The sandbox is open."),
    said("user", "Test it."),
]
