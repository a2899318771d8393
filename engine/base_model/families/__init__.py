"""The model families. Each module here defines one as `FAMILY`, and is found without being listed anywhere."""

from importlib import import_module
from pkgutil import iter_modules

from engine.base_model.family_spec import FamilySpec

FAMILIES: list[FamilySpec] = [import_module(f"{__name__}.{module.name}").FAMILY for module in iter_modules(__path__)]


def family_of(model_type: str) -> FamilySpec:
    """Returns the family of a language model or of a multimodal one. An unknown one takes the transformers backend."""
    for family in FAMILIES:
        if model_type in (family.model_type, family.multimodal_type):
            return family
    return FamilySpec(model_type, layer=None)
