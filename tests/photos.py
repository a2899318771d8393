"""Image files, and what transformers makes of them with its own image processor."""

import io

import numpy as np
from PIL import Image


def picture(seed, height, width):
    """Smooth, as JPEG likes it, and unlike any turn or mirror image of itself."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def photo(seed, height, width):
    return saved(picture(seed, height, width))


class Reference:
    """A sequence is a list of parts: token ids, or an image file."""

    def __init__(self, folder):
        from transformers import AutoConfig, Qwen2VLImageProcessorPil

        self._processor = Qwen2VLImageProcessorPil.from_pretrained(folder)
        self._config = AutoConfig.from_pretrained(folder)

    def tokens(self, parts):
        def ids(part):
            if not isinstance(part, bytes):
                return list(part)
            return [self._config.image_token_id] * (int(self._process([part])["image_grid_thw"].prod()) // 4)

        return [int(token) for part in parts for token in ids(part)]

    def logprobs(self, model, parts):
        """[tokens, vocabulary]"""
        import torch

        inputs = {"input_ids": torch.tensor([self.tokens(parts)])}
        if files := [part for part in parts if isinstance(part, bytes)]:
            kinds = [int(isinstance(part, bytes)) for part in parts for _ in self.tokens([part])]
            inputs |= {**self._process(files), "mm_token_type_ids": torch.tensor([kinds])}
        logits = model(**{name: each.to(model.device) for name, each in inputs.items()}, use_cache=False).logits
        return logits[0].float().log_softmax(-1).cpu()

    def continuation(self, model, parts, tokens):
        """The logprobs of the tokens that follow."""
        logprobs = self.logprobs(model, [*parts, tokens[:-1]])[-len(tokens) :].detach()
        return logprobs[range(len(tokens)), list(map(int, tokens))].numpy()

    def _process(self, files):
        return self._processor([Image.open(io.BytesIO(file)) for file in files], return_tensors="pt")
