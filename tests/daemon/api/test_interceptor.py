import asyncio

import grpc
import pytest

from opprofd.daemon.access.audit import Audit
from opprofd.daemon.access.security import Security
from opprofd.daemon.api.interceptor import AccessInterceptor, Gate
from opprofd.daemon.options import ServeOptions


@pytest.mark.parametrize(
    ("uid", "code"), [(0, grpc.StatusCode.OK), (41001, grpc.StatusCode.PERMISSION_DENIED)]
)
def test_a_new_rpc_is_closed_to_users(uid, code):
    async def echo(request, context):
        return request

    async def call():
        gate = Gate(Security(ServeOptions()), Audit(), max_subscribers=4)
        handlers = {"New": grpc.unary_unary_rpc_method_handler(echo)}
        server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler("opprofd.protos.v1.ProfilerService", handlers)],
            interceptors=[AccessInterceptor(gate, uid)],
        )
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            async with grpc.aio.insecure_channel(
                f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]
            ) as channel:
                return await channel.unary_unary("/opprofd.protos.v1.ProfilerService/New")(b"").code()
        finally:
            await server.stop(0)

    assert asyncio.run(call()) == code
