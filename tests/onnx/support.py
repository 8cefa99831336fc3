import numpy as np
import onnx
import onnxruntime
from onnx import defs, helper, numpy_helper


def parsed(text, opset=21):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(header + text)


def in_onnxruntime(path_or_model, feeds):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    is_model = isinstance(path_or_model, onnx.ModelProto)
    source = path_or_model.SerializeToString() if is_model else path_or_model
    session = onnxruntime.InferenceSession(source, settings, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def single_node(op_type, opset, *inputs, outputs=1, **settings):
    """A model of one node, and its feeds. It is None if the op has no such form in this opset.

    A setting is an attribute or a constant input, whichever the opset makes it.
    """
    if not defs.has(op_type, opset):
        return None
    schema = defs.get_schema(op_type, opset)
    formal = [each.name for each in schema.inputs]
    constants = {name: np.asarray(v) for name, v in settings.items() if name in formal}
    attributes = {name: v for name, v in settings.items() if name not in formal}
    feeds = {f"x{at}": np.asarray(x) for at, x in enumerate(inputs)}
    data = iter(feeds)
    names = [name if name in constants else next(data, "") for name in formal] + [*data]
    while names and not names[-1]:
        names.pop()
    if attributes.keys() - schema.attributes.keys() or len(names) > schema.max_input:
        return None
    results = [f"y{at}" for at in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, **attributes)],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        list(map(helper.make_empty_tensor_value_info, results)),
        [numpy_helper.from_array(x, name) for name, x in constants.items()],
    )
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), feeds
