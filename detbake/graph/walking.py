"""Visiting every part of an ONNX model, however deeply it is nested."""

from collections.abc import Iterator

import onnx
from google.protobuf.message import Message


def stored_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Every initializer and constant in a model, with those of its subgraphs, functions and sparse tensors."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for member in [value] if isinstance(value, Message) else value:
                yield from stored_tensors(member)
