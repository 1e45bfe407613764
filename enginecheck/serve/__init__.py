"""OpenAI's routes over a loaded engine. It needs the extra `serve`."""

from enginecheck.serve.app import create_app

__all__ = ["create_app"]
