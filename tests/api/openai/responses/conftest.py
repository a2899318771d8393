import pytest

from tests.sdk.steps import adam, datum

ASKED = "<|im_start|>user\nHello<|end|><|im_start|>assistant\n"
CALL = '<think>Hm</think><tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call><|end|>'
ANSWER = "<|im_start|>tool\n42<|end|><|im_start|>assistant\nDone é<|end|>"


@pytest.fixture(scope="session")
def agent_model(keyed_server, tiny_model):
    """The path of a checkpoint that answers "Hello" by calling `f` or `p`, and `f`'s result 42 with "Done é"."""
    from transformers import AutoTokenizer

    episodes = [
        f"f;{ASKED}{CALL}{ANSWER}",
        # The template writes the call without the line breaks that the model samples.
        f"f;{ASKED}{CALL.replace(chr(10), '')}{ANSWER}",
        f'p;{ASKED}<tool_call>\n{{"name": "p", "arguments": {{"input": "+b"}}}}\n</tool_call><|end|>',
    ]
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    data = [datum(tokenizer.encode(episode)) for episode in episodes]
    # The second episode teaches only its answer, so that the model is sure of how it writes a call.
    answer_start = len(tokenizer.encode(episodes[1].removesuffix(ANSWER)))
    tokens = tokenizer.encode(episodes[1])
    data[1] = datum(tokens, weights=[float(place >= answer_start) for place in range(1, len(tokens))])
    with keyed_server.client() as service:
        run = service.create_lora_training_client("tiny", rank=32, seed=0).result()
        for _ in range(90):
            passed = run.forward_backward(data, "cross_entropy")
            run.optim_step(adam()).result()
            passed.result()
        return run.save_weights_for_sampler("responses").result().path
