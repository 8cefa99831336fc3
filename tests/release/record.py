"""Record a release's public surface, pickles and ONNX files, in a folder named for its version.

    python -m tests.release.record CHECKOUT

Run it once for each release, with torch and onnx installed. The folder never changes afterwards.
"""

import os
import pickle
import sys
from pathlib import Path


def record(checkout):
    os.environ["OPRT_DEVICE"] = "cpu"  # A Tensor's pickle names its device.
    sys.path.insert(0, str(checkout))
    import oprt
    from tests.release import samples, surface

    if not Path(oprt.__file__).is_relative_to(checkout):
        sys.exit(f"{checkout} holds no oprt: {oprt.__file__} was imported instead.")
    folder = Path(__file__).with_name(oprt.__version__)
    folder.mkdir()
    (folder / "surface.txt").write_text("\n".join([*surface.lines(), ""]), encoding="utf-8")
    samples.save_onnx_file(folder / "model.onnx")
    samples.save_newer_onnx_file(folder / "newer_ops.onnx")
    for name, (make, _, _) in samples.PICKLES.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(make(), protocol=4))
    (folder / "public_names.pkl").write_bytes(pickle.dumps(surface.by_name(), protocol=4))
    print(f"Recorded {oprt.__file__} in {folder}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    record(Path(sys.argv[1]).resolve())
