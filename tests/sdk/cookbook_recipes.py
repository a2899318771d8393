"""Runs recipes of tinker-cookbook as their commands would, with their default losses, on made-up data."""

import json
import os
import runpy
import sys
from pathlib import Path

from tinker_cookbook.recipes.rubric.generate_data import generate_dataset

policy, grader, folder = sys.argv[1:]
launch = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "recipe.py"))["main"]
os.chdir(folder)
os.environ["HF_DATASETS_CACHE"] = "cache"


def data_set(name, config, row):
    """A folder of a data set's name takes the place of the Hub's."""
    Path(name).mkdir(parents=True)
    Path(name, "train.jsonl").write_text(f"{json.dumps(row)}\n" * 6)
    Path(name, "README.md").write_text(f"---\nconfigs:\n- config_name: {config}\n  data_files: train.jsonl\n---\n")


def run(recipe, settings):
    launch([recipe, f"model_name={policy}", f"log_path={recipe}", "lora_rank=4", "max_steps=3", *settings.split()])


chat = [{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": "Ahoy"}]
data_set("HuggingFaceH4/no_robots", "default", {"messages": chat})
data_set("openai/gsm8k", "main", {"question": "What is 0 + 1?", "answer": "#### 1"})
train, test = generate_dataset(num_train=6, num_test=1, seed=0, write_dir=".")

run("sl_loop", "batch_size=2 learning_rate=1e-2")
# rl_loop takes no seed, and skips a step if no group has mixed rewards. At this length, about half of the samples win.
run("rl_loop", "batch_size=2 group_size=16 max_tokens=12")
run("math_rl.train", "groups_per_batch=2 group_size=8 max_tokens=64 sampling_steps_ahead=2 eval_every=0")
run(
    "rubric.train",
    f"renderer_name=role_colon grader_llm_name={grader} grader_renderer_name=role_colon "
    f"train_jsonl_path={train} test_jsonl_path={test} groups_per_batch=2 eval_every=0",
)
