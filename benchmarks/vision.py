"""ViT beside transformers on the same threads: python -m benchmarks.vision [MODEL] [--threads N]"""

import argparse
import time

import numpy as np
import torch
from transformers import AutoModelForImageClassification

import enginecheck


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="google/vit-base-patch16-224")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    model = AutoModelForImageClassification.from_pretrained(options.model, dtype=torch.float32)
    print("| Batch | enginecheck, images/s | transformers | Ratio |\n|---|---|---|---|")
    with enginecheck.load(options.model, "native", options.threads) as engine, torch.inference_mode():
        for batch in (1, 8):
            size = model.config.image_size
            pixels = np.random.default_rng(0).normal(size=(batch, 3, size, size)).astype(np.float32)
            best = [0.0, 0.0]
            for _ in range(8 if batch == 1 else 3):
                for side, classify in enumerate((engine.classify, lambda x: model(torch.from_numpy(x)))):
                    time.sleep(0.1)  # the other side's threads spin for a while
                    start = time.perf_counter()
                    classify(pixels)
                    best[side] = max(best[side], batch / (time.perf_counter() - start))
            print(f"| {batch} | {best[0]:.2f} | {best[1]:.2f} | {best[0] / best[1]:.2f} |")


if __name__ == "__main__":
    main()
