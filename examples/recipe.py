"""Runs a recipe of tinker-cookbook on a model that hosted Tinker does not have.

    python examples/recipe.py rl_loop model_name=HuggingFaceTB/SmolLM2-135M-Instruct batch_size=4 group_size=4

The cookbook looks a model's renderer up in a fixed table, and some recipes have no setting for it. This gives any other
model the renderer that fits its chat template. It needs only the cookbook, so it can be copied to where that runs.
"""

import argparse
import runpy
import sys

from tinker_cookbook import model_info
from tinker_cookbook.exceptions import ConfigurationError
from tinker_cookbook.tokenizer_utils import get_tokenizer
from tinker_cookbook.utils import cost_estimation


def renderer_for(model_name: str) -> str:
    template = str(get_tokenizer(model_name).chat_template)
    if "<|im_start|>" in template:
        return "qwen3" if "enable_thinking" in template else "qwen3_instruct"
    return "llama3" if "<|start_header_id|>" in template else "role_colon"


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--renderer", help="the cookbook's name of a renderer to use instead")
    parser.add_argument("recipe", help="a module under tinker_cookbook.recipes, such as sl_loop or math_rl.train")
    parser.add_argument("settings", nargs=argparse.REMAINDER, help="the recipe's own settings, as name=value")
    given = parser.parse_args(arguments)
    in_table = model_info.get_model_attributes

    def attributes(model_name: str) -> model_info.ModelAttributes:
        try:
            return in_table(model_name)
        except (ConfigurationError, KeyError, ValueError):
            renderer = given.renderer or renderer_for(model_name)
            return model_info.ModelAttributes("", "", "", renderer != "role_colon", (renderer,))

    model_info.get_model_attributes = attributes
    # The cookbook would otherwise download hosted Tinker's prices.
    cost_estimation.load_model_pricing = lambda **_: None
    sys.argv[1:] = given.settings
    runpy.run_module(f"tinker_cookbook.recipes.{given.recipe}", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(sys.argv[1:])
