"""Objects that earlier releases stored still load, and reproduce their stored outputs."""

import copy
import pickle
import pickletools
import zipfile
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import safetensors

import fastlstm
from fastlstm import interop, nn
from fastlstm._core.saving import file_format, legacy_modules
from tests.fixtures.kinds import KINDS, KINDS_BY_VERSION
from tests.fixtures.storage import get_outputs_file_name, load_object, save_object
from tests.support.frameworks import import_or_skip

FIXTURES = Path(__file__).parent / "fixtures"
STORED_PATHS = [
    pytest.param(path, id=f"{path.parent.name}/{path.name}")
    for path in sorted(FIXTURES.glob("version_*/*"))
    if path.suffix != ".npz"
]

PICKLE_FILE_NAMES = [
    f"{name}.{suffix}"
    for name, kind in KINDS.items()
    for suffix in kind.suffixes
    if suffix in ("pickle", "pt")
]


def assert_matches_stored_outputs(instance, path):
    kind = KINDS[path.stem]
    with np.load(path.with_name(get_outputs_file_name())) as outputs:
        expected = [outputs[key] for key in outputs if key.partition(".")[0] == path.stem]
    assert expected
    for actual, array in zip(kind.evaluate(instance), expected, strict=True):
        assert (actual.shape, actual.dtype) == (array.shape, array.dtype)
        if array.dtype.kind == "f":
            assert np.abs(actual - array).max() <= kind.tolerance * np.abs(array).max()
        else:
            assert actual.tolist() == array.tolist()


@pytest.mark.parametrize("path", STORED_PATHS)
def test_stored_object_reproduces_outputs_and_round_trips(path, tmp_path):
    for package in KINDS[path.stem].required_packages:
        import_or_skip(package)
    instance = load_object(path)
    save_object(instance, tmp_path / path.name)
    for clone in (copy.deepcopy(instance), load_object(tmp_path / path.name), instance):
        assert_matches_stored_outputs(clone, path)


@pytest.mark.parametrize("version", KINDS_BY_VERSION)
def test_format_version_has_fixture_for_each_kind_and_suffix(version):
    kinds = KINDS_BY_VERSION[version]
    expected = {f"{name}.{suffix}" for name, kind in kinds.items() for suffix in kind.suffixes}
    assert expected <= {path.name for path in FIXTURES.glob(f"version_{version}/*")}


def find_private_names(pickled):
    """Returns the private modules, classes and fields in a pickle, except NumPy's and Python's."""
    texts = {text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)}
    paths = {text for text in texts if text.startswith("fastlstm")}
    fields = {text for text in texts if text.startswith("_") and not text.startswith("__")}
    return fields - {"_reconstruct", "_codecs encode"} | {
        path for path in paths if "._" in path or " _" in path
    }


def find_private_names_in_file(path):
    """Excludes the fields that PyTorch's own modules have."""
    if path.suffix != ".pt":
        return find_private_names(path.read_bytes())
    torch = import_or_skip("torch")
    with zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        return find_private_names(archive.read(name)) - {*vars(torch.nn.LSTM(1, 1)), "_metadata"}


@pytest.mark.parametrize("name", PICKLE_FILE_NAMES)
def test_new_pickle_contains_no_private_name(name, tmp_path):
    path = tmp_path / name
    kind = KINDS[path.stem]
    for package in kind.required_packages + kind.factory_packages:
        import_or_skip(package)
    save_object(kind.make(), path)
    assert not find_private_names_in_file(path)


@pytest.mark.parametrize(
    ("name", "expected_subset"),
    [
        ("adam.pickle", {"fastlstm._layers", "fastlstm.nn._linear", "_layers", "_moments"}),
        ("torch_lstm.pt", {"fastlstm.torch._layers LSTM", "_fastlstm_plans"}),
    ],
)
def test_private_names_are_detected_in_version_1_pickles(name, expected_subset):
    assert expected_subset <= find_private_names_in_file(FIXTURES / "version_1" / name)


@pytest.mark.parametrize(
    "name", [name for name, kind in KINDS.items() if "pandas" in kind.required_packages]
)
def test_model_file_fields_are_documented(name, tmp_path):
    import_or_skip("sklearn")
    manual = (FIXTURES.parents[1] / "docs" / "model-files.md").read_text("utf-8")

    def list_field_names(fields):
        for field_name, value in fields.items():
            yield field_name
            if isinstance(value, dict) and "fields" in value:
                yield from list_field_names(value["fields"])

    for model in (KINDS[name].make(), load_object(FIXTURES / "version_2" / f"{name}.pickle")):
        model.save(tmp_path / "model")
        with safetensors.safe_open(tmp_path / "model", "numpy") as file:
            assert file.metadata()["format_version"] == "3"
        fitted = file_format.read(tmp_path / "model")[0]["arguments"]["fitted"]
        assert [field for field in list_field_names(fitted) if f"`{field}`" not in manual] == []


def test_config_round_trips_as_dict_without_private_names():
    config = fastlstm.GRU(1, 1, activations=[("hard_sigmoid", 0.25), "tanh"]).config
    pickled = pickle.dumps(asdict(config))
    assert not find_private_names(pickled)
    assert fastlstm.Config(**pickle.loads(pickled)) == config
    assert copy.deepcopy(config.activations)[0].alpha == 0.25


def create_subclass(base):
    """Registers the subclass in this module, because pickle looks classes up by qualified name."""
    name = f"My{base.__name__}"
    globals()[name] = type(name, (base,), {"__module__": __name__})
    return globals()[name]


def create_quantized_subclass():
    layer = fastlstm.RNN(1, 1).quantize("int16")
    layer.__class__ = create_subclass(fastlstm.Quantized)
    return layer


@pytest.mark.parametrize("protocol", [0, 2, pickle.HIGHEST_PROTOCOL])
@pytest.mark.parametrize(
    "make",
    [
        lambda: create_subclass(fastlstm.LSTM)(1, 2),
        create_quantized_subclass,
        lambda: create_subclass(nn.Linear)(1, 2),
        lambda: create_subclass(nn.Last)(fastlstm.GRU(1, 2)),
        lambda: create_subclass(nn.Sequential)(fastlstm.GRU(1, 2)),
        lambda: create_subclass(interop.KerasRecurrent)(fastlstm.GRU(1, 2), go_backwards=True),
        lambda: create_subclass(nn.SGD)(nn.Linear(1, 2)),
        lambda: create_subclass(nn.Adam)(nn.Linear(1, 2)),
    ],
)
def test_user_subclass_and_attributes_round_trip_through_pickle(make, protocol):
    instance = make()
    instance.note = "public"
    instance._private_note = "private"
    instance.model = "the name of a stored field"
    clone = pickle.loads(pickle.dumps(instance, protocol))
    assert type(clone) is type(instance)
    assert vars(clone).keys() == vars(instance).keys()
    assert (clone.note, clone._private_note, clone.model) == (
        instance.note,
        instance._private_note,
        instance.model,
    )


def test_accelerated_subclass_copy_preserves_options_and_reference_cycles():
    fastlstm_torch = import_package("fastlstm.torch")
    from tests.fixtures.torch_classes import Encoder

    module = fastlstm_torch.accelerate(Encoder(2, 3))
    module.zoneout = 0.25
    module.owners = [module]
    for clone in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module)):
        assert type(clone) is type(module)
        assert vars(clone).keys() == vars(module).keys()
        assert (clone.zoneout, clone.owners[0] is clone) == (0.25, True)


def test_torch_module_with_inconsistent_sizes_can_be_pickled():
    module = import_package("fastlstm.torch").LSTM(2, 4, proj_size=3, cell_clip=0.5)
    module.hidden_size = 2
    clone = pickle.loads(pickle.dumps(module))
    clone.hidden_size = 4
    assert (clone.config.hidden_size, clone.config.cell_clip) == (4, 0.5)


def import_package(module):
    for package in {"torch": ["torch"], "models": ["sklearn"]}.get(module.split(".")[1], []):
        import_or_skip(package)
    return import_module(module)


@pytest.mark.parametrize("path", legacy_modules.MOVED_NAMES)
def test_moved_name_resolves_at_legacy_path(path):
    module, _, name = path.rpartition(".")
    assert callable(getattr(import_package(module), name))


@pytest.mark.parametrize(
    "path",
    [
        "fastlstm._layer.Recurrent",
        "fastlstm._module.load",
        "fastlstm._runtime.set_num_threads",
        "fastlstm._stream.Stream",
        "fastlstm._quantized.Quantized",
        "fastlstm.interop._onnx_export.to_onnx",
        "fastlstm.interop._files.read_model",
        "fastlstm.interop._torch.from_torch",
        "fastlstm.nn._layer.Layer",
        "fastlstm.nn._losses.softmax",
        "fastlstm.reference.sequence.run",
        "fastlstm.torch._accelerate.accelerate",
    ],
)
def test_legacy_pickle_of_class_or_function_resolves_to_public_name(path):
    module, _, name = path.rpartition(".")
    import_package(module)
    actual = pickle.loads(f"c{module}\n{name}\n.".encode())
    assert actual is getattr(import_module(module.rpartition(".")[0]), name)


def test_unknown_legacy_names_raise():
    with pytest.raises(ModuleNotFoundError):
        import_module("fastlstm._absent")
    with pytest.raises(AttributeError, match="Absent"):
        pickle.loads(b"cfastlstm._layers\nAbsent\n.")
