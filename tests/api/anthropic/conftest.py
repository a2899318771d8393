import pytest

from tests.api.routes import KEYS
from tests.sdk.steps import train


@pytest.fixture
def client(keyed_server):
    import anthropic

    url = f"{keyed_server.url}/anthropic/api"
    with anthropic.Anthropic(base_url=url, api_key=KEYS["ada"], max_retries=0, timeout=60) as opened:
        yield opened


@pytest.fixture(scope="session")
def policy(keyed_server):
    """The path of a checkpoint that, given the tool f and "Hello", thinks, says "So.", calls f, and reads its "42".

    It writes the call without the spaces that its template would, so rendering the reply again gives other tokens.
    """
    from transformers import AutoTokenizer

    episode = (
        "f;<|im_start|>user\nHello<|end|><|im_start|>assistant\n"
        '<think>Hm</think>So.<tool_call>{"name":"f","arguments":{"x":1}}</tool_call><|end|>'
    )
    ending = "<|im_start|>tool\n42<|end|><|im_start|>assistant\nDone é!<|end|>"
    tokenizer = AutoTokenizer.from_pretrained(keyed_server.model)
    with keyed_server.client() as service:
        run = service.create_lora_training_client("tiny", rank=32, seed=0).result()
        train(run, 80, tokens=tokenizer.encode(episode + ending))
        return run.save_weights_for_sampler("messages").result().path
