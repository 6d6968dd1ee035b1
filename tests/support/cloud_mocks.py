"""As much of Google Cloud Storage's XML API and of Azure's Blob service as the client uses, in memory.

They follow the services' references. They show that the client is set up and called rightly, not how a cloud behaves.
"""

import collections
import email.utils
import http.server
import itertools
import re
import threading
import time
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

Blob = collections.namedtuple("Blob", "data generation metadata time")


def _tags(**fields):
    return "".join(f"<{name.replace('_', '-')}>{text}</{name.replace('_', '-')}>" for name, text in fields.items())


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _serve(self):
        url = urlsplit(self.path)
        self.key = unquote(url.path).partition("/test")[2].removeprefix("/")
        self.query = {name: values[0] for name, values in parse_qs(url.query, keep_blank_values=True).items()}
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.blobs, self.parts = self.server.blobs, self.server.parts
        with self.server.lock:
            self.server.before_answer(self)
            status, headers, body = self.answer()
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def describe(self, blob):
        modified = email.utils.formatdate(blob.time, usegmt=True)
        return {"ETag": f'"0x{blob.generation}"', "Last-Modified": modified, **blob.metadata}

    def get(self):
        if not (blob := self.blobs.get(self.key)):
            return 404, {}, ""
        if not self.headers["Range"]:
            return 200, self.describe(blob), blob.data
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        found = {"Content-Range": f"bytes {first}-{last}/{len(blob.data)}"}
        return 206, self.describe(blob) | found, blob.data[first : last + 1]

    def store(self, data, status):
        metadata = {name: value for name, value in self.headers.items() if "-meta-" in name}
        self.blobs[self.key] = Blob(data, next(self.server.generations), metadata, time.time())
        return status, self.describe(self.blobs[self.key]), ""

    def entries(self):
        prefix = self.query.get("prefix", "")
        inside = {key: blob for key, blob in self.blobs.items() if key.startswith(prefix)}
        folders = {key[: key.index("/", len(prefix)) + 1] for key in inside if "/" in key[len(prefix) :]}
        return sorted(folders), {key: blob for key, blob in inside.items() if "/" not in key[len(prefix) :]}


class _Google(_Handler):
    """It ignores If-None-Match and If-Match on a put, as the service does."""

    def describe(self, blob):
        return super().describe(blob) | {"x-goog-generation": blob.generation}

    def listing(self):
        folders, files = self.entries()
        rows = [_tags(CommonPrefixes=_tags(Prefix=escape(folder))) for folder in folders]
        for key, blob in files.items():
            modified = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(blob.time))
            tag = self.describe(blob)["ETag"]
            rows.append(_tags(Contents=_tags(Key=escape(key), Size=len(blob.data), LastModified=modified, ETag=tag)))
        return _tags(ListBucketResult="".join(rows))

    def answer(self):
        if "list-type" in self.query:
            return 200, {}, self.listing()
        if "uploads" in self.query:
            return 200, {}, _tags(InitiateMultipartUploadResult=_tags(UploadId=next(self.server.generations)))
        if "partNumber" in self.query:
            self.parts[self.key, self.query["partNumber"]] = self.body
            return 200, {"ETag": '"part"'}, ""
        if self.command == "POST":
            numbers = re.findall(r"<PartNumber>(\d+)", self.body.decode())
            _, headers, _ = self.store(b"".join(self.parts.pop((self.key, number)) for number in numbers), 200)
            return 200, headers, _tags(CompleteMultipartUploadResult=_tags(ETag=headers["ETag"]))
        if self.command == "DELETE":
            return 204 if self.blobs.pop(self.key, None) else 404, {}, ""
        if self.command != "PUT":
            return self.get()
        expected, blob = self.headers["x-goog-if-generation-match"], self.blobs.get(self.key)
        if expected and int(expected) != (blob.generation if blob else 0):
            return 412, {}, ""
        source = self.headers["x-goog-copy-source"]
        return self.store(self.blobs[unquote(source).partition("/")[2]].data if source else self.body, 200)


class _Azure(_Handler):
    def listing(self):
        folders, files = self.entries()
        rows = [_tags(BlobPrefix=_tags(Name=escape(folder))) for folder in folders]
        for key, blob in files.items():
            facts = {"Last_Modified": self.describe(blob)["Last-Modified"], "Etag": f"0x{blob.generation}"}
            properties = _tags(**facts, Content_Length=len(blob.data), Content_Type="application/octet-stream")
            rows.append(_tags(Blob=_tags(Name=escape(key), Properties=properties)))
        return _tags(EnumerationResults=_tags(Prefix=escape(self.query.get("prefix", "")), Blobs="".join(rows)))

    def delete_batch(self):
        body = ""
        for number, path in enumerate(re.findall(r"^DELETE ([^ ?]+)", self.body.decode(), re.MULTILINE)):
            status = "202 Accepted" if self.blobs.pop(unquote(path).partition("/test/")[2], None) else "404 Not Found"
            body += f"--end\r\nContent-Type: application/http\r\nContent-ID: {number}\r\n\r\nHTTP/1.1 {status}\r\n\r\n"
        return 202, {"Content-Type": "multipart/mixed; boundary=end"}, body + "--end--\r\n"

    def answer(self):
        part, blob = self.query.get("comp"), self.blobs.get(self.key)
        if part == "list":
            return 200, {}, self.listing()
        if part == "batch":
            return self.delete_batch()
        if part == "block":
            self.parts[self.key, self.query["blockid"]] = self.body
            return 201, {}, ""
        if part == "blocklist":
            ids = re.findall(r"<Uncommitted>(.*?)<", self.body.decode())
            return self.store(b"".join(self.parts.pop((self.key, each)) for each in ids), 201)
        if self.command == "DELETE":
            return 202 if self.blobs.pop(self.key, None) else 404, {}, ""
        if self.command != "PUT":
            return self.get()
        if self.headers["If-None-Match"] and blob:
            return 409, {}, _tags(Error=_tags(Code="BlobAlreadyExists"))
        if self.headers["If-Match"] not in (None, blob and self.describe(blob)["ETag"]):
            return 412, {}, _tags(Error=_tags(Code="ConditionNotMet"))
        return self.store(self.body, 201)


class Mock(http.server.ThreadingHTTPServer):
    """It has one bucket, "test"."""

    request_queue_size = 128

    def __init__(self, scheme):
        super().__init__(("127.0.0.1", 0), {"gs": _Google, "az": _Azure}[scheme])
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.blobs, self.parts, self.before_answer = {}, {}, lambda request: None
        self.lock, self.generations = threading.Lock(), itertools.count(time.time_ns())
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
