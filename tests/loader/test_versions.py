import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import tflrun
from tests.models import Net
from tflrun.loader.schema import enum_names
from tflrun.loader.versions import newest_version


def with_code(content, number, version):
    model = schema.ModelT.InitFromPackedBuf(content)
    (code,) = model.operatorCodes
    code.builtinCode, code.deprecatedBuiltinCode, code.version = number, min(number, 127), version
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def absolute(version):
    net = Net()
    content = net.model(net.op("ABS", net.input((2,))))
    return with_code(content, schema.BuiltinOperator.ABS, version)


def test_the_newest_versions_are_those_that_litert_registers():
    def litert_knows(number, version):
        try:
            Interpreter(
                model_content=with_code(content, number, version),
                experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            )
        except ValueError as error:
            return "Didn't find op" not in str(error)
        return True

    model = schema.ModelT.InitFromPackedBuf(absolute(1))
    model.subgraphs[0].operators = []  # LiteRT looks up every code, used or not
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    content = bytes(builder.Output())
    for number, op in enum_names("BuiltinOperator").items():
        if op != "CUSTOM":
            assert not litert_knows(number, newest_version(op) + 1), op
            assert newest_version(op) == 1 or litert_knows(number, newest_version(op)), op


@pytest.mark.parametrize(("version", "warnings"), [(5, 0), (6, 1)])
def test_a_newer_version_runs_with_a_warning_at_every_load(version, warnings, caplog):
    for is_warm in (False, True):
        caplog.clear()
        model = tflrun.load(absolute(version), "cpu")
        assert model.run(np.array([-1, 2], "float32"))[0].tolist() == [1, 2]
        assert model._executor.cache.restored == is_warm
        expected = "version 6 of ABS, and tflrun knows versions up to 5"
        assert caplog.text.count(expected) == len(caplog.records) == warnings
