"""Enough of the Hub's HTTP API, on loopback, for the real huggingface_hub to talk to."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34
ROUTE = re.compile(
    r"/(?:api/models/)?([^/]+/[^/?]+)(?:/(?:revision|resolve)/([^/?]+)(?:/([^?]+))?)?"
)


class Handler(BaseHTTPRequestHandler):
    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        route = ROUTE.match(self.path)
        repository, revision, name = route.groups() if route else (None, None, None)
        folder = self.server.repositories.get(repository)
        ranged = "Range" in self.headers
        stage = "list" if name is None else "header" if ranged else self.command
        if failures := self.server.failures.get(stage):
            status, headers = failures.pop(0)
            return self.answer(status, b"<html>", **headers)
        if repository in self.server.gated and name:
            return self.answer(401, X_Error_Code="GatedRepo")
        if folder is None:
            return self.answer(404, X_Error_Code="RepoNotFound")
        if revision not in (None, "main", "v1", COMMIT):
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if name is None:
            siblings = [{"rfilename": str(p.relative_to(folder))} for p in folder.rglob("*.*")]
            info = {"id": repository, "sha": COMMIT, "siblings": siblings}
            return self.answer(200, json.dumps(info).encode())
        data = (folder / name).read_bytes()
        headers = {"X_Repo_Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, data[int(span[1]) : int(span[2]) + 1], **headers)
        if self.command == "GET":
            self.server.downloads.append(name)
        return self.answer(200, data, **headers)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories, self.gated, self.downloads = {}, set(), []
        self.failures = {}  # by stage (list, header, HEAD, GET): the next (status, headers)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()
