"""Record what upstream's own code finds with the seeded weights of tests/support/recorded.py.

    PYTHONPATH=. python scripts/record_oracles.py SOURCES PADDLE_PYTHON [CASE...]

SOURCES holds checkouts named `pjreddie` and `AlexeyAB` (both darknet, after `make libdarknet.so`), `FCOS`, `CenterNet`
and `PaddleDetection` (for its configs). PADDLE_PYTHON has paddlepaddle 3.3.1 and paddledet 2.6.0. This Python needs
yacs. DETBAKE_TEST_DATA holds the stock Darknet cfgs.
"""

import gzip
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from oracles.darknet import Darknet
from oracles.paddle_process import Paddle
from oracles.research_code import CenterNet, Fcos

from tests.support.recorded import CASES, FOLDER, write_checkpoint

KEPT = 60


def main(sources: Path, paddle_python: str, names: list[str]) -> None:
    for name in names or CASES:
        case = CASES[name]
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            if case.oracle == "paddle":
                oracle = Paddle(paddle_python, sources / "PaddleDetection", case, folder)
            else:
                oracle = {"fcos": Fcos, "centernet": CenterNet}.get(case.oracle, Darknet)(sources, case)
            shapes = oracle.shapes()
            path, fingerprint = write_checkpoint(case, shapes, folder, Path(os.environ["DETBAKE_TEST_DATA"]))
            results = [rows[np.argsort(-rows[:, 4], kind="stable")] for rows in oracle.detect(path, case.images())]
        conf = float(results[0][:KEPT, 4][-2:].mean())  # many detections, and none right at the threshold
        found = [rows[rows[:, 4] >= conf].astype(float).round(5).tolist() for rows in results]
        record = {"shapes": shapes, "fingerprint": fingerprint, "conf": conf, "found": found}
        (FOLDER / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(record).encode(), mtime=0))
        print(f"{name}: {' and '.join(str(len(rows)) for rows in found)} detections from {conf:.3f}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
