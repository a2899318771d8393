import shutil

import pytest

from tests.api.openai.templates import JSON_CALLS
from tests.api.routes import KEYS, Things
from tests.server import Server


@pytest.fixture(scope="session")
def keyed_server(tmp_path_factory, tiny_model):
    """A server with a keys file and small limits. Its `http` calls as ada, who is no admin."""
    folder = tmp_path_factory.mktemp("keyed")
    users = "".join(f'[users.{name}]\nkey = "{key}"\n' for name, key in KEYS.items())
    (folder / "keys.toml").write_text(f"{users}admin = true\n")
    limits = ["--max-body-mb", 1, "--max-samples-per-request", 256, "--max-queued-requests", 8]
    flags = ["--api-keys-file", folder / "keys.toml", "--served-model-name", "tiny", *limits]
    model = shutil.copytree(tiny_model, folder / "model")
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text(JSON_CALLS)
    with Server(folder, model, *flags, key=KEYS["ada"]) as server:
        yield server


@pytest.fixture
def things(keyed_server):
    """A session of ada's, with one of everything."""
    with Things.made_on(keyed_server) as made:
        yield made
