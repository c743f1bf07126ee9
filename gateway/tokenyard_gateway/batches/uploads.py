"""`POST /v1/files`: a multipart form, whose file goes to the store as it arrives."""

import time

from python_multipart.multipart import MultipartParser, parse_options_header

from tokenyard_gateway.batches.files import PART_BYTES, ContentWriter, Files
from tokenyard_gateway.batches.input_file import MAX_FILE_BYTES
from tokenyard_gateway.batches.records import KEPT_S, File, file_id_of, new_content_key
from tokenyard_gateway.errors import GatewayError, bad_request
from tokenyard_gateway.transport.server.messages import HttpRequest

_MAX_OTHER_BYTES = 2**14
MAX_FORM_BYTES = MAX_FILE_BYTES + 2 * _MAX_OTHER_BYTES

_MAX_PARTS = 16
_MAX_FILENAME_CHARS = 255
_LEAST_KEPT_S = 3600


class _Form:
    """One upload's parser. It keeps the short fields, and hands on the bytes of `file`."""

    def __init__(self, content_type: bytes) -> None:
        media_type, options = parse_options_header(content_type)
        if media_type != b"multipart/form-data" or not (boundary := options.get(b"boundary")):
            raise bad_request("Send multipart/form-data, with the fields 'purpose' and 'file'.")
        self.filename: str | None = None
        self.has_ended = False
        self._fields: dict[bytes, bytearray] = {}
        self._name = b""
        self._headers = bytearray()
        self._content: list[bytes] = []
        self._other_bytes = 0
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, i, j: self._keep(self._headers, data[i:j]),
                "on_header_value": lambda data, i, j: self._keep(self._headers, data[i:j]),
                "on_header_end": lambda: self._keep(self._headers, b"\n"),
                "on_headers_finished": self._begin_part,
                "on_part_data": self._add_data,
                "on_end": lambda: setattr(self, "has_ended", True),
            },
        )

    def feed(self, data: bytes) -> bytes:
        self._parser.write(data)
        content, self._content = b"".join(self._content), []
        return content

    def field(self, name: str) -> str | None:
        value = self._fields.get(name.encode())
        return None if value is None else value.decode(errors="replace").strip()

    def _begin_part(self) -> None:
        header, options = b"content-disposition", {}
        for line in bytes(self._headers).split(b"\n"):
            if line.lower().startswith(header):
                options = parse_options_header(line[len(header) :])[1]
        self._headers.clear()
        self._name = options.get(b"name", b"")
        if self._name in self._fields or len(self._fields) == _MAX_PARTS:
            raise bad_request("The form repeats a field, or has too many. Send one file at a time.")
        self._fields[self._name] = bytearray()
        if self._name == b"file":
            name = options.get(b"filename") or b"upload"
            self.filename = name.decode(errors="replace")[:_MAX_FILENAME_CHARS]

    def _add_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == b"file":
            self._content.append(data[start:end])
        else:
            self._keep(self._fields[self._name], data[start:end])

    def _keep(self, buffer: bytearray, data: bytes) -> None:
        self._other_bytes += len(data)
        if self._other_bytes > _MAX_OTHER_BYTES:
            raise bad_request("The form's content must be in the field 'file'.", "file")
        buffer += data


async def store_upload(request: HttpRequest, files: Files, owner: str) -> File:
    if request.encoding:
        raise GatewayError(415, "unsupported_encoding", "Upload the file without compressing it.")
    key = new_content_key(time.time())
    writer = files.writer(owner, key)
    try:
        file = await _receive(request, files, owner, key, writer)
        # Other uploads may have taken the room meanwhile.
        if await files.room_bytes(owner) < 0:
            raise files.no_room()
    except BaseException:
        await writer.discard()
        raise
    await files.add(owner, file)
    return file


def kept_seconds(anchor: object, seconds: object, param: str) -> int:
    if anchor != "created_at":
        raise bad_request(f"'{param}.anchor' must be 'created_at'.", param)
    if type(seconds) is not int or not _LEAST_KEPT_S <= seconds <= KEPT_S:
        raise bad_request(f"'{param}.seconds' must be from {_LEAST_KEPT_S} to {KEPT_S}.", param)
    return seconds


async def _receive(
    request: HttpRequest, files: Files, owner: str, key: str, writer: ContentWriter
) -> File:
    stream = request.stream
    assert stream is not None
    room_bytes = await files.room_bytes(owner)
    try:
        form = _Form(request.headers.get(b"content-type", b""))
        while data := await stream.read():
            if writer.size < PART_BYTES:
                request.hold(2 * len(data))
            await writer.write(form.feed(data))
            if writer.size > MAX_FILE_BYTES:
                raise stream.too_large()
            if writer.size > room_bytes:
                raise files.no_room()
    except ValueError:
        raise bad_request("The multipart form is malformed.") from None
    if not form.has_ended:
        raise bad_request("The multipart form is cut short.")
    if form.field("purpose") != "batch":
        raise bad_request("'purpose' must be 'batch': files have no other use here.", "purpose")
    if form.filename is None or not writer.size:
        raise bad_request("The form has no 'file', or it is empty.", "file")
    anchor, seconds = form.field("expires_after[anchor]"), form.field("expires_after[seconds]")
    kept_s = KEPT_S
    if anchor is not None or seconds is not None:
        number = int(seconds) if seconds and seconds.isdecimal() and len(seconds) < 10 else None
        kept_s = kept_seconds(anchor, number, "expires_after")
    await writer.flush()
    return File(file_id_of(key, kept_s), writer.size, form.filename, "batch")
