"""Enough of the Hub's HTTP API, on loopback, for the real client to publish and download."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_stand_in"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.requests = {}, {}, []
        self.down, self.mirror, self.corrupt_downloads = False, False, 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def commit(self, repo_id, branch, files):
        repo = self.repos[repo_id]
        sha = hashlib.sha1(f"{repo_id}{len(repo['commits'])}".encode()).hexdigest()
        files = {**repo["commits"].get(repo["branches"].get(branch), {}), **files}
        repo["commits"][sha] = {name: content for name, content in files.items() if content is not None}
        repo["branches"][branch] = sha
        return sha

    def files(self, repo_id, revision="main"):
        repo = self.repos[repo_id]
        return repo["commits"][repo["branches"].get(revision, revision)]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, status, body=None, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body or {}).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(content), "Content_Type": "application/json", **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def handle_any(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append((self.command, path))
        known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if hub.down:
            return self.reply(503)
        if path.startswith("/blobs/"):
            hub.blobs[path.removeprefix("/blobs/")] = body
            return self.reply(200)
        if self.command == "POST" and not known:
            return self.reply(401, {"error": "Invalid credentials"})
        if path == "/api/validate-yaml":
            return self.reply(200)
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/(\w+)/([^/]+)/?(.*))?", path)
        repo_id, action, revision, rest = match.groups() if match else (None,) * 4
        repo = hub.repos.get(repo_id)
        if repo is None or (repo["private"] and not known):
            return self.reply(404 if repo is None else 401, X_Error_Code="RepoNotFound")
        if action == "info":
            return self.lfs_batch(json.loads(body))
        if action == "branch":
            repo["branches"][revision] = repo["branches"]["main"]
        sha = repo["branches"].get(revision or "main", revision)
        if sha not in repo["commits"]:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if action == "preupload":
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = [
                {"path": name, "uploadMode": "regular" if name.endswith(".md") else "lfs", "shouldIgnore": False}
                for name in names
            ]
            return self.reply(200, {"files": modes})
        if action == "commit":
            return self.commit(repo_id, revision, body)
        if action == "resolve":
            return self.resolve(sha, repo["commits"][sha].get(rest))
        if action == "tree":
            files = repo["commits"][sha].items()
            return self.reply(
                200, [{"type": "file", "path": name, "size": len(held), "oid": sha} for name, held in files]
            )
        siblings = [{"rfilename": name} for name in repo["commits"][sha]]
        return self.reply(200, {"id": repo_id, "sha": sha, "private": repo["private"], "siblings": siblings})

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def create(self, request):
        hub, repo_id = self.server, f"{request['organization'] or 'me'}/{request['name']}"
        if repo_id in hub.repos:
            return self.reply(409, {"url": f"{hub.url}/{repo_id}"})
        private = bool(request.get("private")) or request.get("visibility") == "private"
        hub.repos[repo_id] = {"private": private, "commits": {}, "branches": {}}
        hub.commit(repo_id, "main", {})
        return self.reply(200, {"url": f"{hub.url}/{repo_id}"})

    def lfs_batch(self, request):
        objects = [
            {**each, "actions": {"upload": {"href": f"{self.server.url}/blobs/{each['oid']}"}}}
            for each in request["objects"]
        ]
        return self.reply(200, {"objects": objects})

    def commit(self, repo_id, branch, body):
        hub, files = self.server, {}
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "deletedFile":
                files[value["path"]] = None
            elif line["key"] != "header":
                files[value["path"]] = (
                    hub.blobs[value["oid"]] if line["key"] == "lfsFile" else base64.b64decode(value["content"])
                )
        sha = hub.commit(repo_id, branch, files)
        return self.reply(200, {"commitUrl": f"{hub.url}/{repo_id}/commit/{sha}", "commitOid": sha})

    def resolve(self, sha, content):
        if content is None:
            return self.reply(
                404, **({} if self.server.mirror else {"X_Error_Code": "EntryNotFound", "X_Repo_Commit": sha})
            )
        tag = f'"{hashlib.sha256(content).hexdigest()}"'
        if self.command == "GET" and self.server.corrupt_downloads:
            self.server.corrupt_downloads -= 1
            content = content[:-3] + bytes([content[-3] ^ 1]) + content[-2:]
        return self.reply(200, content, ETag=tag, X_Repo_Commit=sha)
