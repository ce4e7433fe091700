"""Enough of the Hugging Face Hub's protocol, on loopback, to download models and to upload one."""

import base64
import hashlib
import json
import re
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.revisions = {}
        self.refusals = {}
        self.requests = []
        self.outages = []
        """The statuses that the next requests for a file get, one each."""

    def commit(self, name, files, branch="main"):
        """Publish `files`, which is a folder or contents by path, and return the commit."""
        if not isinstance(files, dict):
            found = (each for each in Path(files).rglob("*") if each.is_file())
            files = {each.relative_to(files).as_posix(): each.read_bytes() for each in found}
        commit = hashlib.sha1(uuid.uuid4().bytes).hexdigest()
        self.commits[commit] = files
        self.revisions.setdefault(name, {}).update({branch: commit, commit: commit})
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        found = re.fullmatch(r"/(.+?)/resolve/([^/]+)/(.+)", path)
        if not found:
            return self.answer(404)
        name, revision, file = found.groups()
        if hub.outages:
            return self.answer(hub.outages.pop(0))
        if refusal := hub.refusals.get(name) or hub.refusals.get(file):
            return self.answer(refusal[0], headers=dict(zip(("X-Error-Code", "X-Error-Message"), refusal[1:])))
        if name not in hub.revisions:
            return self.answer(401, headers={"X-Error-Code": "RepoNotFound"})
        commit = hub.revisions[name].get(revision)
        if not commit:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        content = hub.commits[commit].get(file)
        if content is None:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.answer(200, content, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'})

    do_HEAD = do_GET

    def do_POST(self):
        hub = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        reply = {}
        if self.path == "/api/repos/create":
            reply = {"url": "{0}/{organization}/{name}".format(hub.address, **json.loads(body))}
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            reply = {"files": [{**each, "uploadMode": "regular", "shouldIgnore": False} for each in files]}
        elif found := re.match(r"/api/models/(.+)/commit/main", self.path):
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            commit = hub.commit(found[1], {each["path"]: base64.b64decode(each["content"]) for each in files})
            reply = {"commitUrl": f"{hub.address}/{found[1]}/commit/{commit}", "commitOid": commit}
        self.answer(200, json.dumps(reply).encode())

    def answer(self, status, content=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(content)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
