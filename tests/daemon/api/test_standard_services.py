"""Health and reflection, asked by gRPC's own clients."""

import json
import subprocess
import sys

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from opprofd.protos.v1 import window_pb2
from tests.support.cli import Served
from tests.support.needs import need_tool

SERVICE = "opprofd.protos.v1.ProfilerService"
SERVICES = {
    SERVICE,
    "grpc.health.v1.Health",
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
}


@pytest.fixture(scope="module")
def daemon():
    with Served() as served:
        yield served


@pytest.fixture
def channel(daemon):
    with grpc.insecure_channel(daemon.address) as opened:
        yield opened


def test_health_knows_the_server_and_its_service_only(channel):
    health = HealthStub(channel)
    for name in ("", SERVICE):
        assert health.Check(HealthCheckRequest(service=name)).status == HealthCheckResponse.SERVING
    with pytest.raises(grpc.RpcError) as refusal:
        health.Check(HealthCheckRequest(service="other"))
    assert refusal.value.code() == grpc.StatusCode.NOT_FOUND
    watch = health.Watch(HealthCheckRequest(service="other"))
    assert next(watch).status == HealthCheckResponse.SERVICE_UNKNOWN
    assert watch.cancel()  # false if it had ended


def test_a_watcher_is_told_when_the_daemon_stops():
    with Served() as daemon, grpc.insecure_channel(daemon.address) as channel:
        watch = HealthStub(channel).Watch(HealthCheckRequest())
        assert next(watch).status == HealthCheckResponse.SERVING
        daemon.process.terminate()
        assert [answer.status for answer in watch] == [HealthCheckResponse.NOT_SERVING]


def test_a_client_learns_every_service_by_reflection(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    pool = DescriptorPool(database)
    assert set(database.get_services()) == SERVICES
    assert all(pool.FindServiceByName(name).methods for name in SERVICES)
    assert (
        pool.FindFileByName(window_pb2.DESCRIPTOR.name).serialized_pb == window_pb2.DESCRIPTOR.serialized_pb
    )


@pytest.mark.parametrize(
    "theirs", [health_pb2.DESCRIPTOR, reflection_pb2.DESCRIPTOR], ids=lambda file: file.package
)
def test_the_messages_are_those_of_the_protocols(channel, theirs):
    def layout(message):
        return [
            (field.name, field.number, field.type, field.type_name, field.label) for field in message.field
        ]

    (service,) = theirs.services_by_name.values()
    ours = ProtoReflectionDescriptorDatabase(channel).FindFileContainingSymbol(service.full_name)
    standard = {
        one.name: layout(one) for one in FileDescriptorProto.FromString(theirs.serialized_pb).message_type
    }
    assert ours.message_type and all(layout(one) == standard[one.name] for one in ours.message_type)


def test_each_question_on_a_stream_has_its_answer(channel):
    found, missing, invalid = 0, grpc.StatusCode.NOT_FOUND.value[0], grpc.StatusCode.INVALID_ARGUMENT.value[0]
    cases = [
        ({"file_containing_symbol": f"{SERVICE}.Attach"}, found),
        ({"file_containing_symbol": f"{SERVICE}.Nothing"}, missing),
        ({"file_containing_symbol": "opprofd.protos.v1.Part"}, found),
        ({"file_by_filename": "/etc/passwd"}, missing),
        ({"file_by_filename": ""}, missing),
        ({"all_extension_numbers_of_type": "opprofd.protos.v1.Window"}, found),
        ({"all_extension_numbers_of_type": "Nothing"}, missing),
        ({"file_containing_extension": {"containing_type": "opprofd.protos.v1.Window"}}, missing),
        ({}, invalid),
        ({"list_services": ""}, found),
    ]
    requests = [reflection_pb2.ServerReflectionRequest(**fields) for fields, _ in cases]
    answers = list(ServerReflectionStub(channel).ServerReflectionInfo(iter(requests)))
    assert [answer.original_request for answer in answers] == requests
    assert [answer.error_response.error_code for answer in answers] == [code for _, code in cases]
    assert all(answer.WhichOneof("message_response") for answer in answers)


@pytest.mark.external
def test_grpcurl_describes_and_calls_them(daemon):
    def grpcurl(*args, flags=()):
        command = [
            need_tool("grpcurl"),
            "-plaintext",
            *flags,
            daemon.address.replace("unix:", "unix://"),
            *args,
        ]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    described = grpcurl("describe")
    assert all(f"{name} is a service" in described for name in SERVICES)
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    listed = grpcurl(
        "grpc.reflection.v1.ServerReflection/ServerReflectionInfo", flags=["-d", '{"list_services": ""}']
    )
    assert {row["name"] for row in json.loads(listed)["list_services_response"]["service"]} == SERVICES


def test_they_can_share_a_process_with_the_real_packages():
    script = """
import asyncio, grpc
from opprofd.daemon.api.standard_services import add_standard_services
from opprofd.protos.v1.service_pb2 import DESCRIPTOR

async def add():
    add_standard_services(grpc.aio.server(), DESCRIPTOR.services_by_name["ProfilerService"], asyncio.Event())

asyncio.run(add())
import grpc_health.v1.health_pb2, grpc_reflection.v1alpha.reflection_pb2
asyncio.run(add())
"""
    subprocess.run([sys.executable, "-c", script], check=True)
