"""The protobuf messages of a bundle's metadata, with only the fields that tflrun reads."""

from functools import cache
from typing import Any

from tflrun.errors import ModelError
from tflrun.text.extra import importing_extra

# By message and field name: the field's number, and its type. A type in a list is repeated.
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Ids": {"ids": (1, ["int32"])},
    "Token": {"ids": (1, "Ids"), "text": (2, "string")},
    "Affixes": {"prefix": (1, "string"), "suffix": (2, "string")},
    "Roles": {"user": (1, "Affixes"), "assistant": (2, "Affixes"), "system": (3, "Affixes")},
    "Sampler": {
        "kind": (1, "int32"),
        "k": (2, "int32"),
        "p": (3, "float"),
        "temperature": (4, "float"),
        "seed": (5, "int32"),
    },
    "Llm": {
        "start": (1, "Token"),
        "stops": (2, ["Token"]),
        "roles": (3, "Roles"),
        "sampler": (4, "Sampler"),
        "max_tokens": (5, "int32"),
        "template": (7, "string"),
        "suppressed": (9, "Ids"),
        "pad": (13, "Token"),
    },
    "State": {
        "prefill_input": (1, "string"),
        "prefill_output": (2, "string"),
        "decode_input": (3, "string"),
        "decode_output": (4, "string"),
    },
    "Masks": {"kind": (1, "int32"), "window": (3, "int32")},
    "LlmExecutor": {"states": (2, ["State"]), "masks": (3, "Masks")},
    "Executor": {"llm": (1, "LlmExecutor")},
    # MediaPipe's older format. A .task file may hold either; only this one has text in field 5.
    "TaskProbe": {"stops": (5, ["bytes"])},
    "TaskAffixes": {"prefix": (2, "string"), "suffix": (3, "string")},
    "TaskRoles": {
        "user": (1, "TaskAffixes"),
        "assistant": (2, "TaskAffixes"),
        "system": (3, "TaskAffixes"),
    },
    "Task": {
        "start_id": (4, "int32"),
        "stops": (5, ["string"]),
        "start": (6, "string"),
        "normalizations": (7, ["int32"]),
        "turn": (8, "TaskAffixes"),
        "roles": (17, "TaskRoles"),
    },
}


def parse(message: str, content: bytes) -> Any:
    with importing_extra():
        from google.protobuf.message import DecodeError
    try:
        return _classes()[message].FromString(content)
    except (DecodeError, UnicodeError) as error:
        raise ModelError("the bundle is damaged: its metadata cannot be read") from error


@cache
def _classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="bundle.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            field = message.field.add(name=field_name, number=number, label=kinds.LABEL_OPTIONAL)
            if isinstance(kind, list):
                field.label, kind = kinds.LABEL_REPEATED, kind[0]
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    classes: dict[str, Any] = message_factory.GetMessages([file])
    return classes
