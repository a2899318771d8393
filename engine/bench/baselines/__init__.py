"""Measures what people would use in place of this server, on the same data. No server is up meanwhile."""

PEFT = "PEFT"
TUNED_PEFT = "tuned PEFT"
GENERATE = "PEFT generate"
GENERATE_ONE = "PEFT generate, one adapter"
VLLM = "vLLM"
VLLM_SAMPLER = "vLLM behind the server"
UNSLOTH = "Unsloth"

TRAINING_BASELINES = (PEFT, TUNED_PEFT, UNSLOTH)
DECODING_BASELINES = (GENERATE, GENERATE_ONE, VLLM, VLLM_SAMPLER)
