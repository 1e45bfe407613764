"""Trees of checkpoints, laid out as the tools that fill a registry do it."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import gguf
from safetensors.numpy import save_file

from tests.repair.support import lora
from tests.support import GgufFile, copy_safetensors, fixture, read_tensors


def put(path, data=""):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        data if isinstance(data, bytes) else (data if isinstance(data, str) else json.dumps(data)).encode()
    )
    return path


def put_gguf(path, name="llama"):
    return put(path, fixture(name, "gguf").read_bytes())


def sharded(folder, name="llama", below=""):
    """Three shards and their index. Gives the shards."""
    folder = copy_safetensors(name, folder)
    (folder / "model.safetensors").unlink()
    (folder / below).mkdir(exist_ok=True)
    tensors = read_tensors(name)
    files = {key: f"{below}model-0000{at % 3 + 1}-of-00003.safetensors" for at, key in enumerate(tensors)}
    for file in set(files.values()):
        save_file({key: tensors[key] for key in tensors if files[key] == file}, folder / file)
    put(folder / "model.safetensors.index.json", {"weight_map": files})
    return [folder / file for file in sorted(set(files.values()))]


def split_gguf(path):
    """In parts, as the gguf package splits a model. Gives them."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    source = GgufFile(fixture("llama", "gguf"))
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=12)
    for key, field in gguf.GGUFReader(fixture("llama", "gguf")).fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for key, values in source.tensors.items():
        writer.add_tensor(key, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(Path(path).parent.glob(f"{Path(path).stem}-*-of-*.gguf"))


def adapter(folder, base, **config):
    Path(folder).parent.mkdir(parents=True, exist_ok=True)
    lora(Path(folder), config={"base_model_name_or_path": base, **config})
    return Path(folder)


def snapshot(cache, repository, commit, name="llama", card="", **changes):
    """A commit in the hub's cache, where each file is a link to a blob. It becomes the main branch."""
    root = Path(cache, f"models--{repository.replace('/', '--')}")
    folder = copy_safetensors(name, root / "snapshots" / (commit * 40), **changes)
    put(folder / "README.md", card)
    for file in list(folder.iterdir()):
        blob = put(root / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest(), file.read_bytes())
        file.unlink()
        file.symlink_to(os.path.relpath(blob, folder))
    put(root / "refs" / "main", commit * 40)
    put(root / ".no_exist" / (commit * 40) / "adapter_model.safetensors")
    return folder


def ollama_store(store, name="tiny", **layers):
    """A model with these further layers. Gives its manifest."""
    listed = []
    for kind, data in {"model": fixture("llama", "gguf").read_bytes(), **layers}.items():
        digest = hashlib.sha256(data).hexdigest()
        put(Path(store, "blobs", f"sha256-{digest}"), data)
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    return put(Path(store, "manifests", "registry.ollama.ai", "library", name, "latest"), {"layers": listed})


def pickled(folder):
    put(Path(folder, "pytorch_model.bin"), b"\x80\x02")
    shutil.copy(fixture("llama").with_name("config.json"), folder)


def verdicts(result):
    return {each["source"]: each["verdict"] for each in result.json["reports"]}
