"""The guide's example family, added as the guide says, passes the test that the guide names."""

from unittest import mock

import pytest

from engine.base_model.families import FAMILIES
from tests.docs.snippets import ROOT, blocks
from tests.worker import families
from tests.worker.model import test_architectures


@pytest.mark.slow
def test_the_example_family_runs_natively_and_matches_peft(tmp_path):
    guide = dict(blocks(ROOT / "docs" / "guides" / "add-a-model-family.md"))
    family_file = {}
    exec(guide["python"], family_file)
    family = family_file["FAMILY"]
    tiny_config = eval("{" + guide["text"] + "}", vars(families))
    with (
        mock.patch("engine.base_model.families.FAMILIES", [*FAMILIES, family]),
        mock.patch.dict(families.NATIVE, tiny_config),
    ):
        test_architectures.test_training_and_sampling_match_peft(family.model_type, tmp_path)
