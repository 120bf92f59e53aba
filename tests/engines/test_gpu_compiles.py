"""Known without a GPU: that the kernels compile and fit, and that CUDA has the graphs' operators."""

import re
import subprocess
import sys

import onnx
import pytest

from penchant.bundles.bundle import Bundle
from penchant.engines.cuda.plan import ATTENTION_REGISTERS, WIDEST_HEAD, WIDEST_STATE, Blocks, plan_for
from penchant_train.models.random_weights import REFERENCE
from support.bundles import publish_random
from support.conformance import MODELS

slow = pytest.mark.slow
WIDEST = {
    "attention": "mlp",
    "width": 128,
    "state_width": WIDEST_STATE,
    "attention_layers": (300, ATTENTION_REGISTERS - 128),
    "head_layers": (WIDEST_HEAD, 8),
}

# From "Operators implemented by CUDAExecutionProvider" in ONNX Runtime's docs/OperatorKernels.md, at commit
# 008eeb96 and for opset 17. The wheel cannot be asked: it shows its CUDA kernels only where cuBLAS loads.
FLOAT, INT64, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL
CUDA_OPERATORS = {
    operator: types
    for types, operators in {
        (FLOAT,): "Conv Exp Gemm GRU LeakyRelu Log MatMul PRelu Reciprocal Relu Sigmoid Softmax Sqrt Tanh",
        (FLOAT, BOOL): "Pad",
        (FLOAT, INT64): "Add Clip Div Greater GreaterOrEqual Less Max Min Mul Neg Pow Range ReduceSum Sub",
        (FLOAT, INT64, BOOL): "Cast Concat Equal Expand Flatten Gather Identity Reshape Shape Slice Split "
        "Squeeze Transpose Unsqueeze",
        (INT64,): "ConstantOfShape",
    }.items()
    for operator in operators.split()
}


@pytest.mark.parametrize(
    ("choices", "capability"),
    [
        pytest.param(REFERENCE, 80, id="reference-sm_80"),
        pytest.param(REFERENCE, 90, id="reference-sm_90"),
        pytest.param({"width": 128}, 90, id="default-sm_90", marks=slow),
        pytest.param({"kind": "din"}, 80, id="din-sm_80", marks=slow),
        pytest.param({"evolution": "scan"}, 90, id="scan-sm_90", marks=slow),
        pytest.param(WIDEST, 90, id="widest-sm_90", marks=slow),
        pytest.param(MODELS["dien-agru-mlp-odd"], 80, id="agru-sm_80", marks=slow),
        pytest.param(MODELS["dien-aigru-mlp-deep"], 90, id="aigru-sm_90", marks=slow),
    ],
)
def test_the_kernels_compile_and_fit_on_the_chip(tmp_path, choices, capability):
    pytest.importorskip("nvidia.cu13", reason="install the dev extra on Linux, for NVIDIA's compilers")
    from cuda.core import Linker, LinkerOptions, ObjectCode
    from numba import cuda

    from penchant.engines.cuda.attention_kernel import attention_kernel
    from penchant.engines.cuda.device_functions import SIGNATURE
    from penchant.engines.cuda.interest_kernel import interest_kernel, lanes_for

    plan, blocks = plan_for(Bundle(publish_random(tmp_path, **choices)))[0], Blocks()
    kernels = {interest_kernel(plan, blocks): lanes_for(plan, blocks) * blocks.group}
    if plan.attention:
        kernels[attention_kernel(plan, blocks)] = blocks.pairs
    for kernel, threads in kernels.items():
        ptx, _ = cuda.compile_ptx(kernel, SIGNATURE, cc=divmod(capability, 10))
        assert f".target sm_{capability}" in ptx
        assert ".f64" not in ptx

        # A launch goes through link-time optimisation, so that is the code whose needs count.
        code, _ = cuda.compile(
            kernel, SIGNATURE, device=False, abi="numba", cc=divmod(capability, 10), output="ltoir"
        )
        options = LinkerOptions(
            arch=f"sm_{capability}",
            link_time_optimization=True,
            verbose=True,
            ptxas_options="-v",
            no_cache=True,
        )
        linker = Linker(ObjectCode.from_ltoir(code), options=options)
        linker.link("cubin")
        used = {
            what: int(amount)
            for amount, what in re.findall(r"(\d+) (registers|bytes stack|bytes smem)", linker.get_info_log())
        }
        assert used["registers"] * threads <= 64 * 1024
        assert used["bytes smem"] <= 48 * 1024
        assert used["bytes stack"] == 0, "weights or state have spilled out of the registers"


def test_the_compiler_loads_without_the_name_that_numpy_2_5_dropped():
    script = (
        "import numpy; vars(numpy).pop('row_stack', None);"
        "import penchant.engines.cuda.fused, numba.cuda.np.arrayobj"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "name",
    ["dien-default", "dien-scan", "dien-aigru-mlp-deep", "dien-gru", "din-mlp", "rtcn", "lr", "deepfm"],
)
def test_the_cuda_provider_has_every_operator(tmp_path, name):
    for file in publish_random(tmp_path, **MODELS[name]).glob("*.onnx"):
        model = onnx.shape_inference.infer_shapes(onnx.load(file))
        graph = model.graph
        assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 17)]
        types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info)}
        types |= {value.name: value.type.tensor_type.elem_type for value in graph.output}
        types |= {weight.name: weight.data_type for weight in graph.initializer}
        for node in graph.node:
            if node.op_type != "Constant":  # these become weights when the graph loads
                assert types[node.input[0]] in CUDA_OPERATORS.get(node.op_type, ()), (file.name, node.op_type)
            if node.op_type == "GRU":
                assert onnx.helper.get_node_attr_value(node, "linear_before_reset") == 1
