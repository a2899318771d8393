"""Reads how a model takes images from its files, without torch."""

from typing import Any

import structlog

from engine.base_model.families import family_of
from engine.base_model.files import read_side_file
from engine.records.images import VisionInfo

log = structlog.get_logger()

# transformers uses these values for the keys that the files leave out.
_DEFAULTS: dict[str, Any] = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
}


def read_vision(source: str, revision: str | None, config: dict[str, Any]) -> VisionInfo | None:
    """Returns how the model takes images, given the content of its `config.json`.

    The result is None for an architecture without supported vision, and for a model without an image processor's file.
    """
    family = family_of(config["model_type"])
    if not family.takes_images or config["model_type"] != family.multimodal_type:
        return None
    try:
        # transformers 5 saves a processor's parts in one file. The published models have the older one.
        saved = read_side_file(source, revision, "processor_config.json").get("image_processor")
        saved = saved or read_side_file(source, revision, "preprocessor_config.json")
        if not saved:
            return None
        processor, tower = _DEFAULTS | saved, config["vision_config"]
        return VisionInfo(
            token_id=config["image_token_id"],
            token_side=tower["patch_size"] * tower["spatial_merge_size"],
            min_pixels=processor.get("min_pixels") or processor["size"]["shortest_edge"],
            max_pixels=processor.get("max_pixels") or processor["size"]["longest_edge"],
            mean=processor["image_mean"],
            std=processor["image_std"],
        )
    except (ValueError, KeyError, TypeError) as error:
        log.warning("serving without images: the image processor's settings cannot be read", why=repr(error))
        return None
