"""SmolVLM beside transformers in float32, on the same threads: python -m benchmarks.pictures [--threads N] [--cpu-time]

Each side goes from a picture and a question to the first token, and then decodes 32 more.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image

import enginecheck
from enginecheck.engine.decoder.prompts import prompt_feed

STEPS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--size", type=int, nargs=2, default=(640, 480), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with --threads 1")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    torch.set_num_threads(options.threads)
    folder = Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", ignore_patterns=["onnx/*"]))
    image = Image.effect_mandelbrot(tuple(options.size), (-2, -1.2, 1, 1.2), 100).convert("RGB")
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "Describe this picture."}]
    messages = [{"role": "user", "content": parts}]

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
        json.loads((folder / "processor_config.json").read_text())["image_seq_len"],
        json.loads((folder / "chat_template.json").read_text())["chat_template"],
    )

    def theirs(mark: Callable[[], None]) -> list[int]:
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[image], return_tensors="pt")
        marking = transformers.LogitsProcessorList([lambda _, scores: (mark(), scores)[1]])
        ids = model.generate(**inputs, max_new_tokens=STEPS + 1, eos_token_id=[], logits_processor=marking)
        return list(ids[0, -STEPS - 1 :].tolist())

    def ours(mark: Callable[[], None]) -> list[int]:
        session, tokens = engine.session(), []
        logits = engine.feed_many([(session, prompt_feed(engine._model, messages)[1]())])[0]
        while True:
            mark()
            tokens.append(int(np.argmax(logits)))
            if len(tokens) > STEPS:
                return tokens
            logits = session.feed(tokens[-1:])

    best, replies = np.full((2, 3), np.inf), []
    with enginecheck.load(folder, "native", options.threads) as engine, torch.inference_mode():
        count = len(prompt_feed(engine._model, messages)[0])
        for _ in range(options.rounds):
            for row, side in zip(best, (ours, theirs), strict=True):
                time.sleep(0.1)  # the other side's threads spin for a while
                marks = [clock()]
                replies.append(side(lambda marks=marks: marks.append(clock())))
                np.minimum(row, (marks[1] - marks[0], marks[-1] - marks[1], marks[-1] - marks[0]), out=row)
    print(f"{count} tokens in the prompt; the replies are {'the same' if replies[0] == replies[1] else 'DIFFERENT'}\n")
    print("| Seconds | enginecheck | transformers | Ratio |\n|---|---|---|---|")
    for name, (own, other) in zip(("to the first token", f"{STEPS} more tokens", "in all"), best.T, strict=True):
        print(f"| {name} | {own:.2f} | {other:.2f} | {other / own:.2f} |")


if __name__ == "__main__":
    main()
