"""The ctypes bindings, held against the headers and libraries of NVIDIA's wheels. Needs no GPU."""

import ctypes
import enum
import functools
import importlib.metadata
import re
from ctypes import c_double, c_int, c_size_t, c_void_p

import pytest

import oprt
from oprt.backends.cublaslt import binding as lt
from oprt.backends.cublaslt.kernel import WORKSPACE_LIMIT
from oprt.backends.cudnn import binding as dnn
from oprt.dtypes import DType
from oprt.errors import DeviceError, Unsupported
from oprt.layout import dense_strides
from oprt.planner.plan import Plan
from oprt.planner.steps import Target
from oprt.runtime.program import OpProgram
from oprt.specs import ArraySpec, DeviceInfo

cffi = pytest.importorskip("cffi", reason="needs cffi, to read the headers")
pytest.importorskip("cuda.bindings", reason="needs the extra cu12 or cu13")

# In the order in which they include each other.
HEADERS = ["library_types.h", "cublas_api.h", "cublasLt.h", "cudnn_graph.h", "cudnn_ops.h"]

# What each binding leaves off the names of an enum, or of the constants of the module itself.
PREFIXES = {
    lt.Status: "CUBLAS_STATUS_",
    lt.DataType: "CUDA_",
    lt.Compute: "CUBLAS_",
    lt.Operation: "CUBLAS_OP_",
    lt.Epilogue: "CUBLASLT_EPILOGUE_",
    lt.ReductionScheme: "CUBLASLT_REDUCTION_SCHEME_",
    lt.MatmulDesc: "CUBLASLT_MATMUL_DESC_",
    lt.MatrixLayout: "CUBLASLT_MATRIX_LAYOUT_",
    lt.MatmulPreference: "CUBLASLT_MATMUL_PREF_",
    lt: "CUBLASLT_",
    dnn.Data: "CUDNN_DATA_",
    dnn.Activation: "CUDNN_ACTIVATION_",
    dnn: "CUDNN_",
}
STRUCT_NAMES = {lt.HeuristicResult: "cublasLtMatmulHeuristicResult_t"}


def classes_in_bindings(base):
    defined = [each for module in (lt, dnn) for each in vars(module).values()]
    return [each for each in defined if isinstance(each, type) and issubclass(each, base)]


MEMBERS = [
    pytest.param(member, id=f"{kind.__name__}.{name}")
    for kind in classes_in_bindings(enum.Enum)
    for name, member in kind.__members__.items()
]
ATTRIBUTES = [each for each in MEMBERS if hasattr(each.values[0], "c_type")]
PLAIN_CONSTANTS = [
    pytest.param(module, name, id=name)
    for module in (lt, dnn)
    for name, value in vars(module).items()
    if type(value) is int
]
FUNCTIONS = [
    pytest.param(library, name, id=library.name + name)
    for library in (lt.cublaslt, dnn.cudnn)
    for name in library.signatures
]


@functools.cache
def files_of_wheels():
    """By name. A system toolkit is never consulted: users have none, and it may be of any age."""
    wheels = [each for each in importlib.metadata.distributions() if each.name.startswith("nvidia")]
    return {file.name: file.locate() for wheel in wheels for file in wheel.files or ()}


@functools.cache
def header_text():
    if missing := [name for name in HEADERS if name not in files_of_wheels()]:
        pytest.skip(f"no installed wheel has {missing[0]}: needs the extra cu12 or cu13")
    return "\n".join(files_of_wheels()[name].read_text() for name in HEADERS)


@functools.cache
def header_code():
    """Less comments and macros. No compiler can read the headers: they include absent files."""
    code = re.sub(r"/\*.*?\*/|//[^\n]*", " ", header_text(), flags=re.DOTALL)
    code = re.sub(r"^\s*#(.*\\\n)*.*", "", code, flags=re.MULTILINE)
    return re.sub(r"\b(CUDNN_DEPRECATED\w*|CUDNNWINAPI|CUBLASWINAPI)\b", "", code)


@functools.cache
def header_types():
    ffi = cffi.FFI()
    typedefs = re.findall(r"\btypedef\b[^;{]*(?:\{[^}]*\}[^;]*)?;", header_code())
    ffi.cdef("\n".join(["typedef struct CUstream_st *cudaStream_t;", *typedefs]))
    return ffi


def constant(name):
    return getattr(header_types().dlopen(None), name)


def name_in_header(member):
    return PREFIXES[type(member)] + member.name


def passed_as(c_type):
    """What the calling convention makes of a ctypes type."""
    family = "pointer" if c_type is c_void_p else "float" if c_type._type_ in "fd" else "integer"
    return family, ctypes.sizeof(c_type)


def declared_as(c_type):
    """The same for a cffi type."""
    family = "float" if c_type.cname in ("float", "double") else "integer"
    return "pointer" if c_type.kind == "pointer" else family, header_types().sizeof(c_type)


@pytest.mark.parametrize("member", MEMBERS)
def test_enum_member_has_the_value_in_the_header(member):
    assert getattr(member, "number", member.value) == constant(name_in_header(member))


@pytest.mark.parametrize(("module", "name"), PLAIN_CONSTANTS)
def test_constant_has_the_value_in_the_header(module, name):
    assert getattr(module, name) == constant(PREFIXES[module] + name)


@pytest.mark.parametrize("attribute", ATTRIBUTES)
def test_attribute_has_the_type_in_its_header_comment(attribute):
    before, _ = re.split(rf"\*/\s*{name_in_header(attribute)}\b", header_text())
    comment = before[before.rindex("/**") :]
    (stated,) = set(re.findall(r"(\w+_t|void ?\*), default", comment))
    name = "c_void_p" if "void" in stated else f"c_{stated.removesuffix('_t')}"
    assert attribute.c_type is getattr(ctypes, name)


@pytest.mark.parametrize("struct", classes_in_bindings(ctypes.Structure))
def test_struct_is_laid_out_as_in_the_header(struct):
    ffi = header_types()
    declared = ffi.typeof(STRUCT_NAMES[struct])
    fields = [(name, getattr(struct, name)) for name, _ in struct._fields_]
    assert [(name, field.offset, field.size) for name, field in fields] == [
        (name, field.offset, ffi.sizeof(field.type)) for name, field in declared.fields
    ]
    assert ctypes.sizeof(struct) == ffi.sizeof(declared)
    assert ctypes.alignment(struct) == ffi.alignof(declared)


@pytest.mark.parametrize(("library", "name"), FUNCTIONS)
def test_function_is_exported_and_takes_the_arguments_in_the_header(library, name):
    (parameters,) = re.findall(rf"Status_t\s+{library.name}{name}\s*(\([^)]*\));", header_code())
    declared = header_types().typeof(f"int (*){parameters}").args
    bound = getattr(library, name).argtypes
    assert list(map(passed_as, bound)) == list(map(declared_as, declared))


def test_cudnn_declines_on_exactly_its_not_supported_statuses():
    statuses = header_types().typeof("cudnnStatus_t").relements
    unsupported = {number for name, number in statuses.items() if "NOT_SUPPORTED" in name}
    assert set(filter(dnn.cudnn._declines, statuses.values())) == unsupported


def test_a_failing_call_raises_with_its_name():
    tensor = dnn.cudnn.create("CreateTensorDescriptor", "DestroyTensorDescriptor")
    with pytest.raises(DeviceError, match="cudnnSetTensor4dDescriptor returned status"):
        dnn.cudnn.SetTensor4dDescriptor(tensor, dnn.TENSOR_NCHW, dnn.Data.FLOAT, 1, 1, 1, -1)


def described(backend, op, *shapes, dtype="float32", allow_tf32=False, **attributes):
    """The one kernel of `backend` in the plan for an H100, with its descriptors made."""
    specs = [ArraySpec(shape, DType(dtype), dense_strides(shape), "cuda:0") for shape in shapes]
    graph = OpProgram(oprt.get_op(op), [], attributes, None).trace(specs).graph
    target = Target(DeviceInfo("cuda", "", (9, 0), 132), prefer=(backend,), allow_tf32=allow_tf32)
    plan = Plan(graph, [spec.layout for spec in specs], None, target)
    (kernel,) = [step.kernel for step in plan.steps if step.backend == backend]
    kernel.describe()
    return kernel


def read_lt(kind, descriptor, *names):
    """Attributes, found by the header's numbers so that the binding cannot agree with itself."""
    getter = lt.cublaslt.load()[f"cublasLt{kind.__name__}GetAttribute"]
    getter.argtypes = [c_void_p, c_int, c_void_p, c_size_t, c_void_p]
    values = []
    for name in names:
        number, size = constant(PREFIXES[kind] + name), c_size_t()
        assert getter(descriptor, number, None, 0, ctypes.byref(size)) == 0
        value = {4: ctypes.c_int32, 8: ctypes.c_int64}[size.value]()
        assert getter(descriptor, number, ctypes.byref(value), size, ctypes.byref(size)) == 0
        values.append(value.value)
    return tuple(values)


def read_layouts(kernel, *names):
    return [read_lt(lt.MatrixLayout, layout, *names) for layout in kernel.layouts]


@pytest.mark.parametrize("attribute", ATTRIBUTES)
def test_cublaslt_keeps_an_attribute_that_is_set(attribute):
    kind = type(attribute)
    descriptor = lt.create(
        kind,
        *{
            lt.MatmulDesc: (lt.Compute.COMPUTE_32F, lt.DataType.R_32F),
            lt.MatrixLayout: (lt.DataType.R_32F, 8, 8, 8),
            lt.MatmulPreference: (),
        }[kind],
    )
    number = 2**40 if ctypes.sizeof(attribute.c_type) == 8 else 2
    lt.set_attribute(descriptor, attribute, number)
    assert read_lt(kind, descriptor, attribute.name) == (number,)


def test_cublaslt_declines_a_value_of_the_wrong_size():
    preference, byte = lt.create(lt.MatmulPreference), ctypes.c_char()
    number = lt.MatmulPreference.MAX_WORKSPACE_BYTES.number
    with pytest.raises(Unsupported, match="cublasLtMatmulPreferenceSetAttribute"):
        lt.cublaslt.MatmulPreferenceSetAttribute(preference, number, ctypes.byref(byte), 1)


@pytest.mark.parametrize(
    ("dtype", "allow_tf32", "stored", "compute", "scale"),
    [
        ("float16", False, "16F", "32F", "32F"),
        ("bfloat16", True, "16BF", "32F", "32F"),
        ("float32", False, "32F", "32F", "32F"),
        ("float32", True, "32F", "32F_FAST_TF32", "32F"),
        ("float64", True, "64F", "64F", "64F"),
    ],
)
def test_matmul_descriptors_hold_the_types(dtype, allow_tf32, stored, compute, scale):
    kernel = described("cublaslt", "MatMul", (8, 16), (16, 24), dtype=dtype, allow_tf32=allow_tf32)
    assert read_layouts(kernel, "TYPE") == [(constant(f"CUDA_R_{stored}"),)] * 4
    assert read_lt(lt.MatmulDesc, kernel.descriptor, "COMPUTE_TYPE", "SCALE_TYPE") == (
        constant(f"CUBLAS_COMPUTE_{compute}"),
        constant(f"CUDA_R_{scale}"),
    )


@pytest.mark.parametrize("trans_x", [False, True])
@pytest.mark.parametrize("trans_y", [False, True])
def test_a_row_major_product_is_described_as_its_column_major_transpose(trans_x, trans_y):
    m, k, n = 8, 16, 24
    x, y = (k, m) if trans_x else (m, k), (n, k) if trans_y else (k, n)
    kernel = described("cublaslt", "FusedGemmEpilogue", x, y, trans_x=trans_x, trans_y=trans_y)
    assert read_layouts(kernel, "ROWS", "COLS", "LD") == [
        (width, height, width) for height, width in (y, x, (m, n), (m, n))
    ]
    assert read_lt(lt.MatmulDesc, kernel.descriptor, "TRANSA", "TRANSB") == tuple(
        constant("CUBLAS_OP_T" if flipped else "CUBLAS_OP_N") for flipped in (trans_y, trans_x)
    )


def test_a_batch_is_described_by_its_strides():
    kernel = described("cublaslt", "MatMul", (8, 16), (5, 16, 24))
    assert read_layouts(kernel, "BATCH_COUNT", "STRIDED_BATCH_OFFSET") == [
        (5, stride) for stride in (16 * 24, 0, 8 * 24, 8 * 24)
    ]


@pytest.mark.parametrize(
    ("bias", "attributes", "epilogue"),
    [
        (False, {}, "DEFAULT"),
        (True, {}, "BIAS"),
        (False, {"activation": "relu"}, "RELU"),
        (True, {"activation": "relu"}, "RELU_BIAS"),
        (False, {"activation": "gelu"}, "GELU"),
        (True, {"activation": "gelu"}, "GELU_BIAS"),
        (False, {"activation": "gelu", "reserve_space": True}, "GELU_AUX"),
        (True, {"activation": "gelu", "reserve_space": True}, "GELU_AUX_BIAS"),
        (True, {"activation": "Gelu"}, "BIAS"),  # The erf form, which cuBLASLt lacks.
    ],
)
def test_matmul_descriptor_holds_the_epilogue(bias, attributes, epilogue):
    shapes = [(8, 16), (16, 24), *[(24,)] * bias]
    kernel = described("cublaslt", "FusedGemmEpilogue", *shapes, **attributes)
    names = "EPILOGUE", "BIAS_POINTER", "EPILOGUE_AUX_POINTER", "EPILOGUE_AUX_LD"
    held, bias_address, aux_address, aux_width = read_lt(lt.MatmulDesc, kernel.descriptor, *names)
    assert held == constant(f"CUBLASLT_EPILOGUE_{epilogue}")
    assert bool(bias_address) == bias
    assert (bool(aux_address), aux_width) == ((True, 24) if "AUX" in epilogue else (False, 0))


def test_matmul_preference_allows_a_workspace_and_only_full_precision_sums():
    preference = described("cublaslt", "MatMul", (8, 16), (16, 24), dtype="float16")._preference()
    names = "MAX_WORKSPACE_BYTES", "REDUCTION_SCHEME_MASK"
    assert read_lt(lt.MatmulPreference, preference, *names) == (
        WORKSPACE_LIMIT,
        constant("CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE"),
    )


def read_dnn(what, descriptor, *c_types):
    values = [c_type() for c_type in c_types]
    assert dnn.cudnn.load()[f"cudnnGet{what}"](descriptor, *map(ctypes.byref, values)) == 0
    return tuple(value.value for value in values)


def read_tensor(descriptor):
    """The data type, then the four sizes."""
    return read_dnn("Tensor4dDescriptor", descriptor, *[c_int] * 9)[:5]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "mode"),
    [
        ("Sigmoid", 1, {}, "SIGMOID"),
        ("Relu", 1, {}, "RELU"),
        ("Tanh", 1, {}, "TANH"),
        ("Clip", 1, {"min": 0.0, "max": 6.0}, "CLIPPED_RELU"),
        ("Elu", 1, {}, "ELU"),
        ("EluGradient", 2, {}, "ELU"),
        ("Swish", 1, {}, "SWISH"),
    ],
)
def test_activation_descriptor_holds_the_mode_and_each_coefficient(op, inputs, attributes, mode):
    kernel = described("cudnn", op, *[(4, 5)] * inputs, **attributes)
    for coefficient in (0.0, 0.7, 6.0):
        kernel.set_coefficient(coefficient)
        assert read_dnn("ActivationDescriptor", kernel.descriptor, c_int, c_int, c_double) == (
            constant(f"CUDNN_ACTIVATION_{mode}"),
            constant("CUDNN_PROPAGATE_NAN"),
            coefficient,
        )


def test_swish_gets_its_beta_through_its_own_setter():
    kernel = described("cudnn", "Swish", (4, 5))
    for beta in (0.5, 1.75):
        kernel.set_coefficient(beta)
        assert read_dnn("ActivationDescriptorSwishBeta", kernel.descriptor, c_double) == (beta,)


@pytest.mark.parametrize(
    ("dtype", "name"),
    [("float16", "HALF"), ("bfloat16", "BFLOAT16"), ("float32", "FLOAT"), ("float64", "DOUBLE")],
)
def test_tensor_descriptor_holds_the_type_and_the_flat_size(dtype, name):
    ((offset, tensor),) = described("cudnn", "Elu", (3, 4, 5), dtype=dtype).pieces
    assert (offset, read_tensor(tensor)) == (0, (constant(f"CUDNN_DATA_{name}"), 1, 1, 1, 60))


def test_an_array_too_large_for_one_descriptor_is_covered_by_several():
    size, covered = 2**32 + 5, 0
    for offset, tensor in described("cudnn", "Elu", (size,), dtype="float16").pieces:
        assert offset == 2 * covered
        covered += read_tensor(tensor)[-1]
    assert covered == size
