"""Stands in for the `vllm` package. $MOCK_DEVICE is its device, $MOCK_FAULT a fault, and $MOCK_NOTES a file.

After token t, the logit of token v is t * v, and 100 more in cached decoding.
"""

import json
import os
import resource
import sys
from types import SimpleNamespace as Record

import numpy as np

__version__ = "0.0.1"
FAULT = os.environ["MOCK_FAULT"]
sys.modules["vllm.entrypoints.llm"] = sys.modules["vllm.v1.worker.cpu_worker"] = Record()
sys.modules["vllm.platforms"] = Record(current_platform=Record(device_type=os.environ["MOCK_DEVICE"]))
ModelRegistry, SamplingParams = Record(models={}), Record


class Tensor(np.ndarray):
    new_zeros = staticmethod(np.zeros)


class LLM:
    def __init__(self, checkpoint, **options):
        with open(os.environ["MOCK_NOTES"], "a") as file:
            print(json.dumps({**options, "pid": os.getpid(), "environment": dict(os.environ)}), file=file)
        is_twin = options["load_format"] != "dummy"
        if FAULT == "broken" or (FAULT == "refuses" and is_twin) or options["dtype"] == FAULT:
            raise ValueError("head size 16 is not supported")
        if FAULT == "starved":
            raise RuntimeError("CUDA out of memory")
        if FAULT == "aborts" and is_twin:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.abort()
        config = Record(quantization=None, dtype="torch." + options["dtype"].replace("auto", "bfloat16"))
        self.llm_engine = Record(model_config=config, engine_core=Record(shutdown=list))
        self.model = Record(compute_logits=lambda token, more: (token * np.arange(10.0) + more)[None].view(Tensor))

    def apply_model(self, function):
        if FAULT != "unsteerable":
            function(self.model)

    def generate(self, prompts, sampling, use_tqdm):
        ids, made = prompts[0]["prompt_token_ids"], []
        while len(made) < sampling.max_tokens:
            made.append(int(self.model.compute_logits([*ids, *made][-1], 100 * bool(made)).argmax()))
        rows = [{each: Record(logprob=token * each) for each in range(10)} for token in ids]
        return [Record(prompt_logprobs=[None, *rows[:-1]], outputs=[Record(token_ids=made, logprobs=rows[-1:])])]
