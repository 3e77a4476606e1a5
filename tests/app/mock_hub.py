"""A Hugging Face Hub on the loopback interface, with faults that a test can order."""

import hashlib
import json
import threading
from collections import defaultdict, namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

NAME = "acme/tiny"
PAGE_SIZE = 4
Request = namedtuple("Request", "method path authorization range")


def git_hash(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def in_lfs(name):
    return name.endswith((".safetensors", ".gguf", ".bin", ".onnx"))


def blob_name(name, data):
    return hashlib.sha256(data).hexdigest() if in_lfs(name) else git_hash(data)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, code, body=b"", headers=(), sent=None):
        self.send_response(code)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])
        self.close_connection = sent is not None

    def refuse(self, code, reason):
        self.reply(code, b'{"error": "refused"}', {"X-Error-Code": reason})

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        headers = self.headers
        hub.requests.append(
            Request(self.command, url.path, headers["Authorization"], headers["Range"])
        )
        path = url.path.removeprefix("/api/models")
        if not path.startswith(f"/{NAME}"):
            return self.refuse(404 if headers["Authorization"] else 401, "RepoNotFound")
        verb, revision, name = [*path[len(NAME) + 2 :].split("/", 2), "", ""][:3]
        commit = hub.refs.get(unquote(revision) or "main", revision)
        if commit not in hub.commits:
            return self.refuse(404, "RevisionNotFound")
        if verb == "resolve":
            return self.send_file(commit, unquote(name))
        if verb == "tree":
            return self.send_tree(commit, int(parse_qs(url.query).get("cursor", ["0"])[0]))
        return self.reply(
            200, json.dumps({"id": NAME, "sha": hub.claimed_commit or commit}).encode()
        )

    do_HEAD = do_GET

    def is_shut_out(self):
        return self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}"

    def send_tree(self, commit, start):
        hub = self.server
        entries = [{"type": "directory", "path": "onnx", "oid": "0" * 40, "size": 0}]
        for name, data in hub.commits[commit].items():
            entry = {"type": "file", "path": name, "oid": git_hash(data), "size": len(data)}
            if in_lfs(name):
                oid = "*" * 64 if self.is_shut_out() else blob_name(name, data)
                entry["lfs"] = {"oid": oid, "size": len(data), "pointerSize": 130}
            entries.append(entry | hub.listed_as.get(name, {}))
        end = start + PAGE_SIZE
        link = (
            f'<{hub.url}/api/models/{NAME}/tree/{commit}?recursive=true&cursor={end}>; rel="next"'
        )
        headers = {"Link": link} if end < len(entries) else {}
        self.reply(200, json.dumps(entries[start:end]).encode(), headers)

    def send_file(self, commit, name):
        hub = self.server
        if self.is_shut_out():
            return self.refuse(403 if self.headers["Authorization"] else 401, "GatedRepo")
        if name not in hub.commits[commit]:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data = hub.commits[commit][name]
        headers = {"ETag": f'"{blob_name(name, data)}"', "X-Repo-Commit": commit}
        if hub.storage and in_lfs(name):
            return self.reply(302, b"moved", {"Location": hub.storage.url + self.path})
        fault = hub.faults[name].pop(0) if hub.faults[name] else None
        if callable(fault):
            fault = fault()
        if isinstance(fault, int):
            return self.reply(fault)
        start = 0
        if self.headers["Range"] and not hub.ignores_range:
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            start += fault == "wrong range"
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        body = data[start:]
        changed = {"flip": body[:-1] + bytes([body[-1] ^ 1]), "long": body * 2, "short": body[:100]}
        sent = len(body) * 6 // 10 if fault == "drop" else None
        return self.reply(206 if start else 200, changed.get(fault, body), headers, sent)


class MockHub(ThreadingHTTPServer):
    """Serves the one repository NAME."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.requests = {}, {}, []
        self.faults = defaultdict(list)  # by file: one for each of the next requests
        self.listed_as = {}  # by file: what overrides its entry in the tree
        self.claimed_commit = None
        self.token = None  # if set, the repository is gated
        self.storage = None  # another server, which LFS files redirect to
        self.ignores_range = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on purpose."""

    def publish(self, files, ref="main"):
        commit = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit], self.refs[ref] = dict(files), commit
        return commit

    def downloads(self):
        """The names of the files that were asked for, in order."""
        paths = [request.path for request in self.requests if request.method == "GET"]
        return [unquote(path.split("/", 5)[5]) for path in paths if "/resolve/" in path]
