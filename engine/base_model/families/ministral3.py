"""Ministral 3, which is Mistral with queries that grow with their position.

Its checkpoints are served for text alone. Their wrapper, `mistral3`, also holds the `mistral` of Mistral Small 3.1.
"""

from engine.base_model.family_spec import FamilySpec

FAMILY = FamilySpec(
    model_type="ministral3",
    multimodal_type="mistral3",
    grows_queries=True,
    cookbook_prefix="language_model.model.",
)
