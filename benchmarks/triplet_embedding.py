"""Times the triplet embedding beside cblearn's, with a quarter of the people held out.

    python triplet_embedding.py JUDGMENTS.jsonl CBLEARN_PYTHON

cblearn needs numpy 1, so CBLEARN_PYTHON is the interpreter of an environment of its own.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tables import print_header, print_row

from fieldmark.similarity.judgments import read_judgments
from fieldmark.similarity.objective import Grids
from fieldmark.similarity.triplet_embedding import DIMENSIONS, embed_triplets

CBLEARN_SCRIPT = """
import sys, time, numpy as np
from cblearn.embedding import STE
triplets = np.load(sys.argv[1])
model = STE(int(sys.argv[2]), heavy_tailed=sys.argv[3] == "True", random_state=0)
start = time.perf_counter()
model.fit(triplets)
print(time.perf_counter() - start)
np.save(sys.argv[1], model.embedding_)
"""


def read_triplets(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the training and the held-out triplets."""
    judgments = [judgment for _, judgment in read_judgments(path) if judgment.picked]
    names = sorted(
        {name for judgment in judgments for name in (judgment.reference, *judgment.shown)}
    )
    index_by_name = {name: index for index, name in enumerate(names)}
    answers = [
        (
            index_by_name[judgment.reference],
            [index_by_name[name] for name in judgment.shown],
            [judgment.shown.index(name) for name in judgment.picked],
            judgment.ordered,
        )
        for judgment in judgments
    ]
    is_held_out = (
        np.unique([judgment.person for judgment in judgments], return_inverse=True)[1] % 4 == 0
    )
    grids = Grids.from_answers(answers)
    return grids[~is_held_out].to_triplets(), grids[is_held_out].to_triplets()


def format_triplet_accuracy(positions: np.ndarray, triplets: np.ndarray) -> str:
    anchor, positive, negative = positions[triplets.T]
    accuracy = np.mean(
        np.linalg.norm(anchor - positive, axis=1) < np.linalg.norm(anchor - negative, axis=1)
    )
    return f"{accuracy:.2%}"


def run_cblearn(python: str, triplets: np.ndarray, heavy_tailed: bool) -> tuple[float, np.ndarray]:
    with tempfile.TemporaryDirectory() as work_directory:
        np.save(path := Path(work_directory, "array.npy"), triplets)
        command = [python, "-c", CBLEARN_SCRIPT, path, str(DIMENSIONS), str(heavy_tailed)]
        return float(subprocess.check_output(command)), np.load(path)


def main(path: str, python: str) -> None:
    train, test = read_triplets(Path(path))
    print_header(
        f"{len(train)} triplets", "Seconds", "cblearn's", "Ratio", "Satisfied", "cblearn's"
    )
    for name, heavy_tailed in [("STE", False), ("t-STE", True)]:
        start_time = time.perf_counter()
        rng = np.random.default_rng(0)
        positions = embed_triplets(train, train.max() + 1, rng, heavy_tailed=heavy_tailed)
        seconds = time.perf_counter() - start_time
        cblearn_seconds, cblearn_positions = run_cblearn(python, train, heavy_tailed)
        print_row(
            name,
            seconds,
            cblearn_seconds,
            cblearn_seconds / seconds,
            format_triplet_accuracy(positions, test),
            format_triplet_accuracy(cblearn_positions, test),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
