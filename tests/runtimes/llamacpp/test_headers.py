"""The predicted header is the one that the converter wrote for each fixture."""

import gguf
import numpy as np
import pytest

from enginecheck.examine.headers import examine
from enginecheck.families.registry import ARCHITECTURES, GGUF_FAMILIES, architecture
from enginecheck.families.spelling import EPSILON_KEYS, SOMETIMES_READ
from enginecheck.loader import open_checkpoint
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import CONVERTERS
from enginecheck.runtimes.llamacpp.loading import loading, module_of
from enginecheck.runtimes.llamacpp.pinned import known
from enginecheck.runtimes.llamacpp.prediction import chosen_class, predict
from fixtures.recipe import read_recipe
from tests import support

AS_CONVERTED = [name for name in support.fixture_names("gguf") if not read_recipe(name).gguf_attributes]
AS_CONVERTED = [name for name in AS_CONVERTED if not read_recipe(name).gguf_names]


@pytest.mark.parametrize("name", AS_CONVERTED)
def test_the_predicted_header_is_the_real_one(name):
    examined, path = examine(support.fixture(name)), support.fixture(name, "gguf")
    config = ConverterConfig(stored := support.edited(examined.checkpoint.config, read_recipe(name).gguf_config))
    config.values |= read_recipe(name).gguf_config
    header = predict(examined, CONVERTERS[chosen_class(stored)[0]], config)

    real = open_checkpoint(path)
    keys = ["general.architecture", *(key for key in real.config if key.startswith(f"{header.architecture}."))]
    keys = [key for key in keys if not key.endswith(".nextn_predict_layers")]  # one was made without --no-mtp
    weights = {key: real.config[key] for key in real.config if key.startswith("xielu.")}  # no header shows their values
    assert header.types == {key: real.types[key] for key in (*keys, *weights)}
    assert [len(header.metadata.pop(key)) for key in weights] == list(map(len, weights.values()))
    assert header.metadata == {
        key: list(real.config[key]) if "[" in real.types[key] else real.config[key] for key in keys
    }
    assert header.tensors == {each.name: each.shape for each in real.tensors.values()}
    if header.generated:
        stored = {each.name: each.data for each in gguf.GGUFReader(path).tensors}
        for key, values in header.generated.items():
            np.testing.assert_allclose(values, stored[key], rtol=1e-6)


def test_every_architecture_has_a_converter():
    """But for the encoder-decoder, whose conversion is refused as unmeasured."""
    declared = [each for name in GGUF_FAMILIES if module_of(name) for each in module_of(name).CONVERTERS.items()]
    assert {each.architecture for _, each in declared} >= GGUF_FAMILIES.keys() - ARCHITECTURES.keys() - {"t5"}
    assert [name for name in ARCHITECTURES if not module_of(name).CONVERTERS] == ["nemotron_h_moe"]  # by `choose`
    assert dict(declared) == dict(CONVERTERS)  # each class is in the file that pinned.toml names


@pytest.mark.parametrize("name", GGUF_FAMILIES)
def test_no_key_that_llama_cpp_reads_is_taken_as_inert(name):
    read = (SOMETIMES_READ & known(f"keys-{name}")).difference(EPSILON_KEYS)
    assert read <= {*architecture(name).reads, *loading(name).types}  # the latter are read and then dropped
