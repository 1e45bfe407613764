"""What a verdict on a 70B model fetches from S3: python -m benchmarks.stores (needs the s3 extra)

moto holds objects in memory, so the store is the tests' stand-in, which serves sparse files on loopback.
"""

import tempfile
from pathlib import Path

import enginecheck
from benchmarks import sparse
from enginecheck.lowering.target import shipped
from tests.loader.stores import stand_in


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, stand_in("s3", Path(scratch)) as store:
        config = sparse.LLAMA_70B | {"architectures": ["LlamaForCausalLM"]}
        texts = sparse.write(store.root / "llama", config, sparse.shapes(config), shards=30)
        headers = sum(map(len, texts))
        print(
            f"| Target | Requests | Bytes | Ratio to the index and headers ({headers:,}) | Not checked |\n{'|---' * 5}|"
        )
        for target in (*shipped(), "all"):
            # About Llama 3's sizes. Each is put anew, so that no run finds the last one's copy.
            for name, size in (("tokenizer.json", 9_085_000), ("tokenizer_config.json", 55_000)):
                store.put(f"llama/{name}", b"{}".ljust(size))
            store.sent, store.asked = 0, []
            report, *_ = enginecheck.check_many([f"{store.address}/llama"], target)
            if report.error:
                raise SystemExit(report.error)
            figures = f"{len(store.asked)} | {store.sent:,} | {store.sent / headers:.1f}"
            print(f"| {target} | {figures} | {'; '.join(report.unchecked)} |")


if __name__ == "__main__":
    main()
