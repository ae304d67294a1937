"""Identification on a GPU: its throughput beside the baseline's, and its agreement with the CPU.

    python gpu.py GUIDE DIRECTORY

The baseline is that of `baseline.py` in half precision. Its weights are random, which does not
change its cost. Each case is warmed up, and then the cases alternate.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from baseline import BATCH_SIZE, CLASS_COUNT
from PIL import Image
from tables import print_header, print_row
from torch.utils.data import DataLoader
from transformers import BitImageProcessorPil, Dinov2Config, Dinov2Model

import fieldmark

ROUND_COUNT = 3
LOADER_PROCESS_COUNT = 8
PROCESSOR = BitImageProcessorPil(size={"shortest_edge": 256})


def load_batch(paths: list[Path]) -> tuple[list[Path], torch.Tensor]:
    images = [Image.open(path).convert("RGB") for path in paths]
    return paths, PROCESSOR(images, return_tensors="pt").pixel_values


def create_baseline(photos: list[Path], output: Path, process_count: int) -> Callable[[], None]:
    """With a `process_count` of 0, the main process decodes the photos."""
    with torch.device("cuda"):
        model = Dinov2Model(Dinov2Config(image_size=518)).half().eval()
        probe = torch.nn.Linear(model.config.hidden_size, CLASS_COUNT).half()
    loader = DataLoader(
        photos,
        BATCH_SIZE,
        collate_fn=load_batch,
        num_workers=process_count,
        persistent_workers=process_count > 0,
    )

    @torch.inference_mode()
    def run_baseline() -> None:
        with output.open("w") as file:
            for paths, pixels in loader:
                top5 = probe(model(pixels.cuda().half()).pooler_output).softmax(dim=1).topk(5)
                for path, labels in zip(paths, top5.indices.tolist(), strict=True):
                    print(json.dumps({"photo": path.name, "labels": labels}), file=file)

    return run_baseline


def read_first_names(output: Path) -> list[str | None]:
    subject_lists = (json.loads(line)["subjects"] for line in output.read_text().splitlines())
    return [
        subjects[0]["candidates"][0]["label"] if subjects else None for subjects in subject_lists
    ]


def main(guide_path: str, directory: Path, output_directory: Path) -> None:
    photos = sorted(directory.iterdir())
    cpu_output, gpu_output, other_output = (
        output_directory / f"{name}.jsonl" for name in ("cpu", "gpu", "other")
    )
    cpu_guide, gpu_guide = (fieldmark.Guide.open(guide_path, device=d) for d in ("cpu", "cuda"))

    def identify_photos(guide: fieldmark.Guide, output: Path, names_only: bool = False) -> None:
        results = guide.identify_all(photos, names_only=names_only)
        fieldmark.write_results(results, output, guide.info, overwrite=True)

    cases = {
        "Baseline": create_baseline(photos, other_output, 0),
        "Baseline with loader processes": create_baseline(
            photos, other_output, LOADER_PROCESS_COUNT
        ),
        "GPU": partial(identify_photos, gpu_guide, gpu_output),
        "GPU, names only": partial(identify_photos, gpu_guide, other_output, names_only=True),
        "CPU": partial(identify_photos, cpu_guide, cpu_output),
    }
    rates = {name: [] for name in cases}
    for _ in range(1 + ROUND_COUNT):
        for name, run_case in cases.items():
            start_time = time.perf_counter()
            run_case()
            rates[name].append(len(photos) / (time.perf_counter() - start_time))
    print_header("Case", "Median photos/s", "Minimum", "Maximum")
    for name, (_, *warm_rates) in rates.items():
        print_row(name, statistics.median(warm_rates), min(warm_rates), max(warm_rates))
    pairs = zip(read_first_names(cpu_output), read_first_names(gpu_output), strict=True)
    print(f"\nEqual first names: {sum(cpu == gpu for cpu, gpu in pairs)} of {len(photos)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(sys.argv[1], Path(sys.argv[2]), Path(temporary_directory))
