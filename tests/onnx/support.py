import onnx
import onnxruntime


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
