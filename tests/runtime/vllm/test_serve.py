"""A vLLM that cannot start is reported with its own reason."""

from engine.runtime.vllm.serve import _relay


def test_the_cause_of_a_validation_error_is_taken_from_its_later_line():
    output = [
        "pydantic_core._pydantic_core.ValidationError: 1 validation error for VllmConfig\n",
        "  Value error, Unsupported quantization config: bits=4, sym=False [type=value_error, input_value=Args(())]\n",
        "RuntimeError: Engine core initialization failed\n",
    ]
    _relay(output, causes := [])
    assert causes == [
        "1 validation error for VllmConfig",
        "Value error, Unsupported quantization config: bits=4, sym=False",
    ]
