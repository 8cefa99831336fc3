"""ONNX models in, and pipelines out. The onnx package is imported only when one is used."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from oprt.errors import require_package

if TYPE_CHECKING:
    from onnx import ModelProto

    from oprt.api.net import Net
    from oprt.onnx.model import Model

__all__ = ["load", "save"]


def load(
    path_or_model: str | os.PathLike[str] | ModelProto,
    *,
    ops: Mapping[str, Callable[..., Any]] | None = None,
) -> Model:
    """An ONNX model as a jitted function, from named inputs to a dict of outputs.

    Call it with keywords, or with one mapping. Any of its `.weights` may be passed by name too.

    `ops` supplies or replaces ops, by names such as "TopK" or "com.example.Scale". Each is an op or
    a formula, `function(*inputs, **attributes)`, whose attributes are keyword-only parameters.
    """
    require_package("onnx", "the extra onnx")
    from oprt.onnx.model import Model
    from oprt.onnx.reading import read

    return Model(read(path_or_model, {} if ops is None else ops))


def save(
    fn_or_net: Callable[..., Any] | Net, path: str | os.PathLike[str], /, *example_args: Any
) -> None:
    """Write a function or a net as an ONNX file, for the shapes and dtypes of `example_args`.

    Arrays and floats among them become the file's inputs. A net takes the arguments of its `run`.
    """
    require_package("onnx", "the extra onnx")
    from oprt.onnx.saving import model_of, write

    write(model_of(fn_or_net, example_args), path)
