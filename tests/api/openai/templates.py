"""Small chat templates."""

# ChatML, with reasoning and tool calls as JSON.
JSON_CALLS = (
    "{% for tool in tools or () %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or () %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# For each format: the markers by which it is known, and how its prompt ends.
JSON = "{# tools <tool_call> </think> #}<|im_start|>assistant\n"
XML = "{# tools <tool_call> <function= </think> #}<|im_start|>assistant\n<think>\n"
UNTHINKING = JSON + "<think>\n\n</think>\n\n"
HARMONY = "{# tools <|channel|> #}<|start|>assistant"
LLAMA = '{# tools "parameters": #}<|start_header_id|>assistant<|end_header_id|>\n\n'
