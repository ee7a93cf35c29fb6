"""Transcribes batches of audio with Whisper. The clips are made-up tones, so the text is nonsense.

memstow run examples/transcribe.py [--short]
"""

import hashlib
import sys
from typing import Any

import numpy as np
import torch
import transformers

MODEL, RATE = "openai/whisper-tiny", 16_000


def main(is_short: bool) -> None:
    # If threads race to make MKL's first vector call, one can get a less exact kernel.
    torch.ones(1).sqrt()
    processor: Any = transformers.WhisperProcessor.from_pretrained(MODEL)
    model: Any = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL)
    rng, digest = np.random.default_rng(0), hashlib.sha256()
    for count in (1,) if is_short else (2, 8, 1, 5, 3, 8):
        pitches = [rng.uniform(0.03, 0.2, rng.integers(10, 100)) for _ in range(count)]
        clips = [np.sin(np.cumsum(each.repeat(RATE // 4))) for each in pitches]
        inputs = processor(
            clips, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True
        )
        output = model.generate(
            **inputs,
            language="en",
            max_new_tokens=4 if is_short else 40,
            output_logits=True,
            return_dict_in_generate=True,
        )
        print(processor.batch_decode(output.sequences, skip_special_tokens=True)[0][:70])
        for logits in output.logits:
            digest.update(logits.contiguous().numpy())
    print("result", digest.hexdigest())


if __name__ == "__main__":
    main("--short" in sys.argv)
