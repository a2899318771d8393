import pytest
import torch
from safetensors.torch import save_file

from engine.base_model.files import read_header


def test_a_header_gives_the_place_of_every_tensors_bytes(tmp_path):
    file, content = tmp_path / "model.safetensors", torch.arange(48, dtype=torch.uint8)
    kinds = (torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.int32)
    tensors = {str(kind): (content + index).view(kind).view(2, -1) for index, kind in enumerate(kinds)}
    tensors |= {"flags": content % 3 == 0, "empty": torch.zeros(0, 4), "scalar": torch.tensor(1.5)}
    save_file(tensors, file, {"format": "pt"})

    found = {each.name: file.read_bytes()[each.start : each.end] for each in read_header(file)}

    assert found == {name: bytes(tensor.flatten().view(torch.uint8).tolist()) for name, tensor in tensors.items()}
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        read_header(file)
