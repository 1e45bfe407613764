"""A running OpenAI-compatible server against a checkpoint: token counts, logprobs and stopping."""
