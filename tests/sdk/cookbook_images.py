"""Runs tinker-cookbook's `vlm_classifier` for four steps, with a folder of red and blue pictures as its data set."""

import os
import sys
from pathlib import Path

model, folder = sys.argv[1], Path(sys.argv[2])
os.environ["HF_DATASETS_CACHE"] = str(folder / "cache")

from PIL import Image  # noqa: E402
from tinker_cookbook.recipes.vlm_classifier.train import ExperimentConfig, run_experiment  # noqa: E402

# `datasets` takes a folder of this name before the Hub's data set.
os.chdir(folder)
for split, count in (("train", 4), ("test", 1)):
    for colour in ("red", "blue"):
        (place := Path("dpdl-benchmark/caltech101", split, colour)).mkdir(parents=True)
        for index in range(count):
            Image.new("RGB", (20 + 4 * index, 16), colour).save(place / f"{index}.png")

small = {"batch_size": 4, "num_epochs": 2, "learning_rate": 1e-2, "eval_every": 3, "max_tokens": 4}
run_experiment(ExperimentConfig(experiment_dir=str(folder / "logs"), model_name=model, **small))
