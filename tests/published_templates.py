"""The chat templates that models' makers published, read from TRL's wheel, which `make install` installs."""

from importlib.metadata import distribution

# By family, the names of the templates that chat is tested on.
FAMILIES = {
    "Qwen3": ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_vl"],
    "Qwen3-Coder": ["qwen3_coder", "qwen3_coder_v2"],
    "Qwen3.5": ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6"],
    "Qwen3.8": ["qwen3_8"],
    "gpt-oss": ["gptoss"],
    "Nemotron": ["nemotron_3_nano", "nemotron_3_super", "nemotron_3_ultra", "nemotron_3_5_lightning"],
    "Llama": ["llama3", "llama3_1", "llama3_2"],
    "Mistral": ["mistral_medium_3_5", "mistral_medium_3_5_v2"],  # Ministral 3 has their markers.
    "Inkling": ["inkling"],
    "Gemma": ["gemma", "gemma3", "gemma4", "gemma4_v10"],
}
NAMES = [name for names in FAMILIES.values() for name in names]


def published_template(name):
    """The text of the template `name`, such as "qwen3". TRL itself is never imported."""
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text(encoding="utf-8")
