"""What an exported page holds, for tests that need no browser."""

import base64
import gzip
import re


def data_of(page):
    """The JSON that the page's scripts unpack."""
    return gzip.decompress(base64.b64decode(re.search(r'id="data"[^>]*>([^<]*)', page)[1])).decode()
