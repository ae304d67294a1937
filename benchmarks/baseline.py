"""The baseline: DINOv2 in float32 with a linear probe, in plain `transformers`.

    python baseline.py DIRECTORY RESULTS.jsonl [base|large]

The probe is not fitted, which does not change its cost. It prints the seconds that the photos took.
"""

import json
import sys
import time
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModel, BitImageProcessorPil

REVISIONS = {
    "base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "large": "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
}
BATCH_SIZE = 16
CLASS_COUNT = 200


@torch.inference_mode()
def main(directory: Path, output: Path, size: str = "base") -> None:
    name, revision = f"facebook/dinov2-{size}", REVISIONS[size]
    processor = BitImageProcessorPil.from_pretrained(name, revision=revision)
    model = AutoModel.from_pretrained(name, revision=revision)
    probe = torch.nn.Linear(model.config.hidden_size, CLASS_COUNT)
    photos = sorted(directory.iterdir())
    start_time = time.perf_counter()
    with output.open("w") as file:
        for offset in range(0, len(photos), BATCH_SIZE):
            batch = photos[offset : offset + BATCH_SIZE]
            pixels = processor(
                [Image.open(path).convert("RGB") for path in batch], return_tensors="pt"
            )
            top5 = probe(model(**pixels).pooler_output).softmax(dim=1).topk(5)
            for photo, labels in zip(batch, top5.indices.tolist(), strict=True):
                print(json.dumps({"photo": photo.name, "labels": labels}), file=file)
    print(time.perf_counter() - start_time)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), *sys.argv[3:])
