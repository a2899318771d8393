"""Times sampling in vLLM's offline engine, with a number of adapters loaded at once."""

import sys
import time
from multiprocessing.connection import Connection
from typing import Any

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest


def main(connection: "Connection[Any, Any]") -> None:
    settings = connection.recv()
    engine = LLM(**settings["options"])
    # vLLM tells adapters apart by their ids, so each takes a slot of its own although they share a folder.
    adapters = [LoRARequest(str(n), n, settings["adapter"]) for n in range(1, settings["options"]["max_loras"] + 1)]

    def sample(prompts: list[list[int]], loras: Any, **params: Any) -> list[list[int]]:
        outputs = engine.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            SamplingParams(ignore_eos=True, detokenize=False, **params),
            lora_request=loras,
            use_tqdm=False,
        )
        return [list(output.outputs[0].token_ids) for output in outputs]

    probes = [[token, token + 1] for token in range(8)]
    if sample(probes, adapters[0], max_tokens=2, temperature=0) == sample(probes, None, max_tokens=2, temperature=0):
        raise RuntimeError("vLLM ignores the adapter, because it knows this model's modules by other names")
    connection.send(0)
    while request := connection.recv():
        loras = [adapters[index % request["adapters"]] for index in range(len(request["prompts"]))]
        started_s = time.perf_counter()
        replies = sample(request["prompts"], loras, max_tokens=request["new_tokens"])
        elapsed_s = time.perf_counter() - started_s
        if any(len(reply) != request["new_tokens"] for reply in replies):
            raise RuntimeError("vLLM ended a sequence early")
        connection.send(elapsed_s)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
