"""Reading the records of a Chrome trace in batches, past whatever is damaged.

The text is cut between two records every few hundred records, and each batch is decoded in one call, so
memory does not grow with the file. Only a batch that fails is taken apart record by record. Profilers
write labels without escaping them, so a record that fails gets one attempt at mending.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from typing import Any

import msgspec

from opprofd.analysis.traces.read.files import Text
from opprofd.analysis.traces.read.records import Record
from opprofd.common.errors import LimitError, OpprofdError

MAX_RECORD_BYTES = 4 * 2**20
"""Also the most that is read before the events, and after them."""

UNREADABLE = "unreadable events"
MENDED = "events mended"
TRUNCATED = "truncated traces"
_LIMIT = f"the limit of {MAX_RECORD_BYTES // 2**20} MiB"
_LESS_METADATA = "export it with less metadata"
TOO_LARGE = f"events over {_LIMIT} each (shorten their names and arguments)"
TOO_DEEP = "events nested beyond Python's recursion limit (flatten their arguments)"
LONG_ENDING = f"traces whose text after the events is over {_LIMIT} ({_LESS_METADATA})"

_FAILURES = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_OPENING = re.compile(rb'"traceEvents"\s*:\s*\[|\A\s*\[(?=\s*\{)')
_FIRST_KEY = rb'\{\s*"(?:ph|name|cat|pid|tid|ts|dur|args|bp|cname|s)"\s*:'
# No escaped string can hold this, since the quotes would have backslashes.
_CUT = re.compile(rb"\}\s*,\s*(?=" + _FIRST_KEY + rb")")
_BARELY_BEGUN = re.compile(rb',\s*(\{\s*("\w*"?\s*)?)?\Z')
_CLOSING = re.compile(rb"(\A|\})\s*(?:,\s*)?\]")
_LABEL = re.compile(r'("(?:name|Call stack)"\s*:\s*")(.*?)(?="\s*(?:,\s*"[\w ]+"\s*:|\}[\s}]*\Z))', re.DOTALL)
# Kineto writes inf as the bandwidth of a copy that took no time, and nothing at all for some empty values.
_NO_NUMBER = re.compile(r'(?<=":)\s*(?:[-+]?(?:nan|inf|infinity)\s*)?(?=[,}])', re.IGNORECASE)
_TOKEN = re.compile(rb'\\.|["{}]', re.DOTALL)
_BLANK = b'{"ph":"M"}'
_TRIES = 16
"""How many places are tried for the end of the events, and how many pieces one record may span."""

_decode = msgspec.json.Decoder(list[Record], strict=False).decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def not_a_trace(name: str) -> OpprofdError:
    return OpprofdError(
        f"{name} is not a PyTorch or Paddle trace",
        "give a file from torch.profiler's export_chrome_trace or Paddle's export_chrome_tracing",
    )


class Scanner:
    """Finds the events at once, or raises. `field` sees what follows them only after `batches` has ended."""

    def __init__(self, text: Text) -> None:
        self.losses: Counter[str] = Counter()
        self._text = text
        self._chunks = iter(text)
        self._closed = False
        start = b""
        for chunk in self._chunks:
            start += chunk
            if opening := _OPENING.search(start, max(0, len(start) - len(chunk) - 1024)):
                self._around = start[: opening.start()]
                self.sample = start[opening.end() :]
                return
            if len(start) > MAX_RECORD_BYTES and _is_unfinished(start):
                raise LimitError(f"{text.name} has no event within {_LIMIT} from its start", _LESS_METADATA)
            if len(start) > MAX_RECORD_BYTES or start.lstrip()[:1] not in b"{[":
                break
        if text.broken or b'"schemaVersion"' in start[:1024]:
            raise OpprofdError(
                f"{text.name} ends or is damaged before its first event", "copy or export it again"
            )
        raise not_a_trace(text.name)

    def field(self, key: str) -> Any:
        """A top-level value, or None. Each is read alone, so that a damaged neighbour does no harm."""
        found = re.search(rb'"%s"\s*:\s*' % key.encode(), self._around)
        try:
            text = self._around[found.end() :].decode(errors="replace") if found else ""
            return json.JSONDecoder(strict=False).raw_decode(text)[0]
        except (ValueError, RecursionError):
            return None

    def batches(self) -> Iterator[list[Record]]:
        pending = b""
        for chunk in chain([self.sample], self._chunks):
            pending += chunk
            is_full = len(pending) > MAX_RECORD_BYTES
            if self._closed:
                if is_full:
                    self.losses[LONG_ENDING] += 1
                    break
            elif is_full and _is_unfinished(pending):
                self.losses[TOO_LARGE] += 1
                pending = _blank_first_record(chain([pending], self._chunks))
            elif (is_full or b'"ph"' in chunk) and (cut := _last_cut(pending)):
                whole, pending = pending[: cut.start() + 1], pending[cut.end() :]
                yield self._batch(whole)
            elif is_full:
                yield self._batch(pending)
                pending = b""
        if self._closed:
            self._around += b"," + pending
        else:
            yield self._batch(_BARELY_BEGUN.sub(b"", pending))
        if beyond := self._around.count(b'"ph"'):  # as in two traces joined by cat
            self.losses[UNREADABLE] += beyond
        if not self._closed or self._text.broken:
            self.losses[TRUNCATED] += 1

    def _batch(self, text: bytes) -> list[Record]:
        try:
            return _decode(b"[%s]" % text)
        except _FAILURES:
            pass
        records: list[Record] = []
        pieces = list(map(self._unless_too_deep, _split(text)))
        at = 0
        while at < len(pieces) and not self._closed:
            found, used = self._next_records(pieces[at : at + _TRIES])
            records += found
            at += used
        if self._closed:
            self._around += b",".join([b"", *pieces[at:]])
        return records

    def _unless_too_deep(self, piece: bytes) -> bytes:
        if not isinstance(_fault(piece), RecursionError):
            return piece
        self.losses[TOO_DEEP] += 1
        return _blank_first_record([piece])

    def _next_records(self, pieces: list[bytes]) -> tuple[list[Record], int]:
        """The records that begin the pieces, and how many pieces they took."""
        text = b""
        # A record whose arguments hold a list of objects was cut into several pieces.
        for used, piece in enumerate(pieces, 1):
            text += b"," + piece if text else piece
            found = _decode_leniently(text)
            if found is not None:
                return found, used
            if text.count(b"[") <= text.count(b"]"):
                break
        piece = pieces[0]
        for last, taken in {piece: 1, text: used}.items():
            for closing in islice(_CLOSING.finditer(last), _TRIES):
                found = self._mended(last[: closing.end(1)])
                if found is not None:
                    self._closed = True
                    self._around += last[closing.end() :]
                    return found, taken
        found = self._mended(piece)
        if found is None:
            self.losses[UNREADABLE] += max(1, piece.count(b'"ph"'))
        return found or [], 1

    def _mended(self, piece: bytes) -> list[Record] | None:
        found = _decode_leniently(piece)
        if found is None and piece.count(b'"ph"') == 1 and piece.count(b'"name"') <= _TRIES:
            text = _NO_NUMBER.sub("null", piece.decode(errors="replace"))
            found = _decode_leniently(text.encode())
            found = found or _decode_leniently(_LABEL.sub(_escape_label, text, count=_TRIES).encode())
            if found is not None:
                self.losses[MENDED] += 1
        return found


def _fault(text: bytes) -> Exception | None:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except _FAILURES as error:
        return error
    return None


def _is_unfinished(text: bytes) -> bool:
    """Whether its first value is sound as far as it goes, and goes beyond its end."""
    return "truncated" in str(_fault(text))


def _blank_first_record(chunks: Iterable[bytes]) -> bytes:
    """A blank in place of the first record, and then the rest of the chunk in which that ends."""
    depth, quoted, escape = 0, False, b""
    for chunk in chunks:
        text = escape + chunk
        for token in _TOKEN.finditer(text):
            quoted ^= token[0] == b'"'
            depth += 0 if quoted else (token[0] == b"{") - (token[0] == b"}")
            if depth == 0:
                return _BLANK + text[token.end() :]
        escape = b"\\" * ((len(text) - len(text.rstrip(b"\\"))) % 2)
    return _BLANK


def _cuts(text: bytes, start: int = 0) -> list[re.Match[bytes]]:
    """Without those in the midst of a list of objects that are not records."""
    cuts = list(_CUT.finditer(text, start))
    if b'"ph"' not in text:
        return cuts
    edges = [start, *(cut.end() for cut in cuts), len(text)]
    is_record = (text.find(b'"ph"', first, last) >= 0 for first, last in pairwise(edges))
    return [cut for cut, sides in zip(cuts, pairwise(is_record), strict=True) if any(sides)]


def _split(text: bytes) -> list[bytes]:
    cuts = _cuts(text)
    starts, ends = [0, *(cut.end() for cut in cuts)], [*(cut.start() + 1 for cut in cuts), len(text)]
    return [text[start:end] for start, end in zip(starts, ends, strict=True)]


def _last_cut(text: bytes) -> re.Match[bytes] | None:
    """The last place that follows a whole record, or at the limit, the last that seems to."""
    cuts: list[re.Match[bytes]] = []
    for start in (max(0, len(text) - 2**12), 0):
        cuts = _cuts(text, start)
        begins = [start, *(cut.end() for cut in cuts)]
        for index in range(len(cuts))[:-_TRIES:-1]:
            # A list of objects in a record's arguments leaves up to two cuts in it.
            for begin in begins[max(0, index - 2) : index + 1][::-1]:
                found = _decode_leniently(text[begin : cuts[index].start() + 1])
                if found and found[-1].ph:
                    return cuts[index]
    return cuts[-1] if cuts and len(text) > MAX_RECORD_BYTES else None


def _escape_label(label: re.Match[str]) -> str:
    return label[1] + json.dumps(label[2])[1:-1]


def _decode_leniently(text: bytes) -> list[Record] | None:
    """Users add arguments of their own: one that has our name and another type costs only itself."""
    try:
        return _decode(b"[%s]" % text)
    except msgspec.ValidationError as error:
        if "args" not in str(error):
            return None
    except _FAILURES:
        return None
    try:
        fields = _decode_fields(text)
        args = _decode_fields(fields["args"]) if bytes(fields["args"]).startswith(b"{") else {}
        kept = {key: value for key, value in args.items() if _is_readable(key, value)}
        return _decode(msgspec.json.encode([fields | {"args": kept}]))
    except (*_FAILURES, KeyError):
        return None


def _is_readable(key: str, value: msgspec.Raw) -> bool:
    try:
        _decode(msgspec.json.encode([{"args": {key: value}}]))
    except _FAILURES:
        return False
    return True
