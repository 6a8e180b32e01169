"""gRPC's standard health and reflection services.

The packages that offer them demand the newest protobuf and grpcio, and would upgrade a job's. The messages are
kept out of protobuf's default pool, where they would clash with those packages' own.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import FileDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from opprofd.common.errors import NotFoundError

_HEALTH = "grpc.health.v1"
_REFLECTIONS = ("grpc.reflection.v1", "grpc.reflection.v1alpha")
_STATUSES = ("UNKNOWN", "SERVING", "NOT_SERVING", "SERVICE_UNKNOWN")

# Each message's fields as `[repeated|oneof] type name number`. They are fixed by gRPC's protocols.
_HEALTH_MESSAGES = {
    "HealthCheckRequest": ["string service 1"],
    "HealthCheckResponse": ["ServingStatus status 1"],
}
_REFLECTION_MESSAGES = {
    "ServerReflectionRequest": [
        "string host 1",
        "oneof string file_by_filename 3",
        "oneof string file_containing_symbol 4",
        "oneof ExtensionRequest file_containing_extension 5",
        "oneof string all_extension_numbers_of_type 6",
        "oneof string list_services 7",
    ],
    "ExtensionRequest": ["string containing_type 1", "int32 extension_number 2"],
    "ServerReflectionResponse": [
        "string valid_host 1",
        "ServerReflectionRequest original_request 2",
        "oneof FileDescriptorResponse file_descriptor_response 4",
        "oneof ExtensionNumberResponse all_extension_numbers_response 5",
        "oneof ListServiceResponse list_services_response 6",
        "oneof ErrorResponse error_response 7",
    ],
    "FileDescriptorResponse": ["repeated bytes file_descriptor_proto 1"],
    "ExtensionNumberResponse": ["string base_type_name 1", "repeated int32 extension_number 2"],
    "ListServiceResponse": ["repeated ServiceResponse service 1"],
    "ServiceResponse": ["string name 1"],
    "ErrorResponse": ["int32 error_code 1", "string error_message 2"],
}


def add_standard_services(server: grpc.aio.Server, ours: ServiceDescriptor, stopping: asyncio.Event) -> None:
    standard = [_health_file(), *map(_reflection_file, _REFLECTIONS)]
    messages = message_factory.GetMessages(standard)
    reflection = _Reflection([*_with_imports(ours.file), *standard])
    health = _Health(ours.full_name, stopping)
    behaviours = {
        "Check": health.check,
        "Watch": health.watch,
        "ServerReflectionInfo": reflection.answer_each,
    }
    for file in standard:
        (service,) = file.service
        handlers = {}
        for method in service.method:
            kinds = (
                "stream" if flag else "unary" for flag in (method.client_streaming, method.server_streaming)
            )
            response = messages[method.output_type[1:]]
            handlers[method.name] = getattr(grpc, f"{'_'.join(kinds)}_rpc_method_handler")(
                behaviours[method.name],
                messages[method.input_type[1:]].FromString,
                lambda fields, response=response: response(**fields).SerializeToString(),
            )
        name = f"{file.package}.{service.name}"
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])


class _Health:
    def __init__(self, service: str, stopping: asyncio.Event) -> None:
        self._known = ("", service)
        self._stopping = stopping

    async def check(self, request: Any, context: object) -> dict[str, str]:
        if request.service not in self._known:
            raise NotFoundError("there is no such service", f"ask about {self._known[1]}, or name none")
        return {"status": "NOT_SERVING" if self._stopping.is_set() else "SERVING"}

    async def watch(self, request: Any, context: object) -> AsyncIterator[dict[str, str]]:
        is_known = request.service in self._known
        yield await self.check(request, context) if is_known else {"status": "SERVICE_UNKNOWN"}
        await self._stopping.wait()
        if is_known:
            yield await self.check(request, context)


class _Reflection:
    def __init__(self, files: Iterable[FileDescriptorProto]) -> None:
        self._files = {file.name: file for file in files}
        self._symbols = {name: file for file in self._files.values() for name in _symbols(file.package, file)}

    async def answer_each(
        self, requests: AsyncIterator[Any], context: object
    ) -> AsyncIterator[dict[str, Any]]:
        async for request in requests:
            yield {"valid_host": request.host, "original_request": request, **self._answer(request)}

    def _answer(self, request: Any) -> dict[str, Any]:
        question = request.WhichOneof("choice")
        if question == "list_services":
            names = [f"{file.package}.{one.name}" for file in self._files.values() for one in file.service]
            return {"list_services_response": {"service": [{"name": name} for name in names]}}
        if (name := request.all_extension_numbers_of_type) in self._symbols:  # proto3 has no extensions
            return {"all_extension_numbers_response": {"base_type_name": name}}
        if file := self._files.get(request.file_by_filename) or self._symbols.get(
            request.file_containing_symbol
        ):
            return {
                "file_descriptor_response": {"file_descriptor_proto": list(self._serialized(file).values())}
            }
        code, text = (grpc.StatusCode.NOT_FOUND if question else grpc.StatusCode.INVALID_ARGUMENT).value
        return {"error_response": {"error_code": code, "error_message": text}}

    def _serialized(self, file: FileDescriptorProto) -> dict[str, bytes]:
        """The file, and then all that it imports."""
        found = {file.name: file.SerializeToString()}
        for name in file.dependency:
            found |= self._serialized(self._files[name])
        return found


def _with_imports(file: FileDescriptor) -> Iterator[FileDescriptorProto]:
    yield FileDescriptorProto.FromString(file.serialized_pb)
    for imported in file.dependencies:
        yield from _with_imports(imported)


def _symbols(scope: str, parent: object) -> Iterator[str]:
    for kind in ("service", "method", "message_type", "nested_type", "enum_type", "field"):
        for child in getattr(parent, kind, ()):
            yield f"{scope}.{child.name}"
            yield from _symbols(f"{scope}.{child.name}", child)


def _health_file() -> FileDescriptorProto:
    file = _file(_HEALTH, "health", _HEALTH_MESSAGES)
    response = file.message_type[1]
    statuses = response.enum_type.add(name="ServingStatus")
    for number, name in enumerate(_STATUSES):
        statuses.value.add(name=name, number=number)
    response.field[0].type = FieldDescriptorProto.TYPE_ENUM
    response.field[0].type_name = f".{_HEALTH}.{response.name}.{statuses.name}"
    types = f".{_HEALTH}.HealthCheckRequest", f".{_HEALTH}.{response.name}"
    methods = file.service.add(name="Health").method
    methods.add(name="Check", input_type=types[0], output_type=types[1])
    methods.add(name="Watch", input_type=types[0], output_type=types[1], server_streaming=True)
    return file


def _reflection_file(package: str) -> FileDescriptorProto:
    file = _file(package, "reflection", _REFLECTION_MESSAGES)
    file.service.add(name="ServerReflection").method.add(
        name="ServerReflectionInfo",
        input_type=f".{package}.ServerReflectionRequest",
        output_type=f".{package}.ServerReflectionResponse",
        client_streaming=True,
        server_streaming=True,
    )
    return file


def _file(package: str, stem: str, messages: dict[str, list[str]]) -> FileDescriptorProto:
    file = FileDescriptorProto(
        name=f"{package.replace('.', '/')}/{stem}.proto", package=package, syntax="proto3"
    )
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for *modifiers, kind, name, number in map(str.split, fields):
            field = message.field.add(name=name, number=int(number))
            field.label = field.LABEL_REPEATED if "repeated" in modifiers else field.LABEL_OPTIONAL
            if kind.islower():
                field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
            else:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{package}.{kind}"
            if "oneof" in modifiers:
                field.oneof_index = 0
        if any(field.HasField("oneof_index") for field in message.field):
            message.oneof_decl.add(name="choice")
    return file
