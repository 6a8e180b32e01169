import socket
import threading
from http import HTTPStatus

from opprofd.common.endpoints import Endpoint
from opprofd.common.http_server import HttpServer, Response


def test_closing_waits_for_an_answer_that_is_on_its_way():
    asked, may_answer = threading.Event(), threading.Event()

    def respond(request):
        asked.set()
        may_answer.wait()
        return Response(HTTPStatus.OK, b"the last data")

    server = HttpServer(Endpoint(host="127.0.0.1"), "--web", respond, lambda: None)
    with socket.create_connection(("127.0.0.1", server.endpoint.port)) as reader:
        reader.sendall(b"GET / HTTP/1.0\r\n\r\n")
        asked.wait()
        closing = threading.Thread(target=server.close)
        closing.start()
        closing.join(1.5)
        assert closing.is_alive()
        may_answer.set()
        closing.join()
        assert reader.makefile("rb").read().endswith(b"the last data")
