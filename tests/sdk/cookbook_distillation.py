"""Runs tinker-cookbook's on-policy distillation recipe, with its default loss, on prompts that need no download."""

import asyncio
import sys

from tinker_cookbook.distillation import datasets
from tinker_cookbook.recipes.distillation import on_policy_distillation as recipe

student, teacher, log_path = sys.argv[1:]
datasets.load_deepmath_prompts = lambda split: ["What is 2 + 2?"] * 12

sizes = {"lora_rank": 8, "groups_per_batch": 2, "group_size": 64, "max_tokens": 1, "learning_rate": 5e-3}
config = recipe.CLIConfig(
    model_name=student, teacher_model=teacher, renderer_name="role_colon", log_path=log_path, **sizes
)
asyncio.run(recipe.cli_main(config))
