"""Serves a folder as the Hugging Face Hub serves models, on loopback. Prints its address, and then each request.

OWNER/NAME/COMMIT/ holds a commit's files, and OWNER/NAME/BRANCH a commit's id. OWNER/NAME/gated holds the token that
the model's files need. While the file `hold` exists, weights that were sent before stop halfway.
"""

import hashlib
import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

ROOT = Path(sys.argv[1])
sent = set()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        print(f"{self.command} {path}\n", end="", flush=True)
        words = [unquote(word) for word in path.removeprefix("/api/models").split("/")[1:]]
        model = ROOT.joinpath(*words[:2])
        if len(words) < 4 or not model.is_dir():
            return self.answer(401, {"X-Error-Message": "Invalid username or password."})
        verb, revision, file = words[2], model / words[3], "/".join(words[4:])
        commit = model / revision.read_text() if revision.is_file() else revision
        if not commit.is_dir():
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if verb == "tree":
            return self.answer(200, {}, json.dumps(listing(commit)).encode())
        gate = model / "gated"
        if gate.exists() and self.headers["Authorization"] != f"Bearer {gate.read_text()}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if not (commit / file).is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit.name})
        content = (commit / file).read_bytes()
        return self.answer(200, {"X-Repo-Commit": commit.name, "ETag": hashlib.sha256(content).hexdigest()}, content)

    do_HEAD = do_GET

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        half = len(content) // 2
        self.wfile.write(content[:half])
        while self.path.endswith(".safetensors") and self.path in sent and (ROOT / "hold").exists():
            time.sleep(0.02)
        sent.add(self.path)
        self.wfile.write(content[half:])

    def log_message(self, *_):
        pass


def listing(commit):
    return [
        {"type": "file" if path.is_file() else "directory", "path": str(path.relative_to(commit))}
        | {"size": path.stat().st_size, "oid": "0" * 40}
        for path in commit.rglob("*")
    ]


with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
