"""Near-duplicates and outliers among 1,000 real ones: python -m benchmarks.planted IMAGES HAM10000_metadata.csv"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageOps

from benchmarks.harness import ROOT, run_command


def _edit_image(image: Image.Image, number: int, rng: np.random.Generator) -> Image.Image:
    fraction = rng.uniform(0.7, 0.9)
    corner = rng.random(2) * (1 - fraction)
    cropped = image.crop(tuple(np.concatenate([corner, corner + fraction]) * (image.size * 2)))
    edits = [image, image.reduce(2), cropped, ImageOps.mirror(image), ImageOps.flip(cropped).resize((224, 224))]
    return edits[number % len(edits)]


def _draw_outlier(number: int, size: tuple[int, int], rng: np.random.Generator) -> Image.Image:
    """Draw a blank frame, a form, a chart, a colour card or random pixels."""
    kind = number % 5
    width, height = size
    if kind == 4:
        return Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))
    image = Image.new("RGB", size, "black" if number == 0 else "white")
    draw = ImageDraw.Draw(image)
    for line in range(8):
        if kind == 1:
            draw.text(
                (width // 20, line * height // 8), f"Item {rng.integers(1000)}: ____________  [ ] yes  [ ] no", "black"
            )
        elif kind == 2:
            draw.rectangle(
                (line * width // 8, int(rng.integers(height)), line * width // 8 + width // 12, height), "steelblue"
            )
        elif kind == 3:
            draw.rectangle((line * width // 8, 0, width, height), tuple(rng.integers(0, 256, 3).tolist()))
    return image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("table", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    files = {path.stem: path for path in options.images.rglob("*.jpg")}
    real = pd.read_csv(options.table)[["image_id", "lesion_id", "dx"]].sample(1000, random_state=options.seed)
    with tempfile.TemporaryDirectory() as directory:
        work_directory = Path(directory)
        planted = []
        for name in real["image_id"]:
            shutil.copy(files[name], work_directory)
        for number, (name, _, label) in enumerate(real.to_numpy()[:30]):
            image: Image.Image = Image.open(files[name])
            new = f"copy-{name}" if number < 20 else f"foreign-{number}"
            image = _edit_image(image, number, rng) if number < 20 else _draw_outlier(number - 20, image.size, rng)
            image.save(work_directory / f"{new}.jpg", quality=int(rng.integers(40, 90)))
            planted.append([new, new, label])
        pd.concat([real, pd.DataFrame(planted, columns=real.columns)]).to_csv(work_directory / "table.csv", index=False)
        data = [f"--data.root={work_directory}", "--data.table=table.csv"]
        run_command("audit", "--config", ROOT / "configs/own-images.yaml", *data, "--out", work_directory / "audit")
        pairs = pd.read_csv(work_directory / "audit/duplicates.csv")[["image_a", "image_b"]].to_numpy().tolist()
        outliers = pd.read_csv(work_directory / "audit/outliers.csv")
    copy_count = sum(f"copy-{min(pair)}" == max(pair) for pair in pairs[:25])
    is_planted = outliers["image"].str.startswith("foreign")
    print(f"{copy_count} of 20 copies in the first 25 pairs; {is_planted[:20].sum()} of 10 outliers in the first 20")
    scores = outliers["score"]
    print(f"Scores: planted outliers from {scores[is_planted].min()}, other images up to {scores[~is_planted].max()}")


if __name__ == "__main__":
    main()
