"""The blobs that Ollama wrote, and stores that hold them."""

import hashlib
import json
from pathlib import Path

from tests.support import REMOVE, GgufFile

BLOBS = Path(__file__).parents[1] / "fixtures" / "ollama"


def blob(case):
    return BLOBS / f"{case}.gguf"


def edited_blob(case, folder, **edits):
    """A copy with the edits of `copy_gguf`."""
    folder.mkdir(parents=True, exist_ok=True)
    return GgufFile(blob(case)).write(folder / "model.gguf", **edits)


def renamed(case, architecture):
    """The edits of the metadata that give a blob another architecture."""
    metadata = GgufFile(blob(case)).metadata
    old = f"{metadata['general.architecture']}."
    own = {key: value for key, value in metadata.items() if key.startswith(old)}
    new = {f"{architecture}.{key.removeprefix(old)}": value for key, value in own.items()}
    return dict.fromkeys(own, REMOVE) | new | {"general.architecture": architecture}


def store_model(store, config=None, **layers):
    """Put `ollama://tiny` in a store. A layer is a path, a text or what JSON holds."""

    def entry(media_type, value):
        text = value if isinstance(value, str | Path) else json.dumps(value)
        data = text.read_bytes() if isinstance(text, Path) else text.encode()
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)}

    manifest = {
        "config": entry("application/vnd.docker.container.image.v1+json", config or {}),
        "layers": [entry(f"application/vnd.ollama.image.{kind}", value) for kind, value in layers.items()],
    }
    path = store / "manifests/registry.ollama.ai/library/tiny/latest"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest))
    return "ollama://tiny"
