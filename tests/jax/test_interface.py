"""The XLA FFI declarations, serialized executables and sharded calls."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental.serialize_executable import serialize

import fastlstm
import fastlstm.jax
from tests.support.platforms import run_python

# The struct in xla_ffi.h, the struct in XLA, and the fields, as "name:xla_name" if the two differ
STRUCTS = [
    ("InternalExtension", "InternalExtension", "struct_size type next"),
    ("Version", "Api_Version", "struct_size extension_start major_version minor_version"),
    ("Metadata", "Metadata", "api_version traits state_type_id"),
    ("MetadataExtension", "Metadata_Extension", "extension_base metadata"),
    ("ErrorArguments", "Error_Create_Args", "struct_size extension_start message errc"),
    ("Api", "Api", "create_error:XLA_FFI_Error_Create"),
    ("Buffer", "Buffer", "dtype data rank dims"),
    ("Buffers", "Args", "size buffers:args"),
    ("Buffers", "Rets", "size buffers:rets"),
    ("String", "ByteSpan", "ptr len"),
    ("Array", "Array", "dtype size data"),
    ("Attributes", "Attrs", "size types names attrs"),
    ("CallFrame", "CallFrame", "extension_start api args rets attrs"),
]
CONSTANTS = {
    "kMetadataExtension": "Extension_Metadata",
    **{
        f"k{name}": f"DataType_{name.upper()}"
        for name in ("Pred", "S32", "U8", "U32", "F32", "F64")
    },
    "kArray": "AttrType_ARRAY",
    "kString": "AttrType_STRING",
    "kInvalidArgument": "Error_Code_INVALID_ARGUMENT",
    "kResourceExhausted": "Error_Code_RESOURCE_EXHAUSTED",
}


def test_ffi_declarations_match_jaxlib_header():
    lines = ['#include "jax/xla_ffi.h"', '#include "xla/ffi/api/c_api.h"']
    lines.append("using namespace fastlstm::xla;")
    for name, xla_name in CONSTANTS.items():
        lines.append(f"static_assert(int({name}) == int(XLA_FFI_{xla_name}));")
    lines.append("static_assert(kApiMajor == XLA_FFI_API_MAJOR && kApiMinor <= XLA_FFI_API_MINOR);")
    for struct, xla_struct, fields in STRUCTS:
        for field_names in (field.split(":") for field in fields.split()):
            for expression in ("offsetof({}, {})", "sizeof({}::{})"):
                actual = expression.format(struct, field_names[0])
                expected = expression.format(f"XLA_FFI_{xla_struct}", field_names[-1])
                lines.append(f"static_assert({actual} == {expected});")
    include_flags = [f"-I{Path(__file__).parents[2] / 'csrc'}", "-isystem", jax.ffi.include_dir()]
    compiler = os.environ.get("CXX", "c++")
    command = [compiler, "-std=c++20", "-fsyntax-only", *include_flags, "-xc++", "-"]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_serialized_executable_runs_in_another_process(tmp_path):
    layer = fastlstm.LSTM(3, 5, peephole="full", seed=0)
    x = np.ones((4, 2, 3), "float32")
    function = jax.jit(lambda x: fastlstm.jax.run(layer, layer.params, x)[0])
    executable = serialize(function.lower(x).compile())
    (tmp_path / "case.pickle").write_bytes(pickle.dumps((executable, x, layer(x)[0])))
    script = """
        import pathlib, pickle, numpy as np, fastlstm.jax
        from jax.experimental.serialize_executable import deserialize_and_load
        executable, x, expected = pickle.loads(pathlib.Path("case.pickle").read_bytes())
        assert np.array_equal(deserialize_and_load(*executable)(x), expected)
    """
    result = run_python(script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_sharded_outputs_and_gradients_match_unsharded():
    command = [sys.executable, "-m", "tests.jax.sharding_checks"]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
