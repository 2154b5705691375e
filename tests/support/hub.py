"""A stand-in for the Hugging Face hub on loopback, which serves one folder as one repository."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


@contextmanager
def serving(repository, folder):
    """Yields the address, and the list of the files that are downloaded."""
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
    tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]} for name in files]
    info = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            name = path.removeprefix(f"/{repository}/resolve/{COMMIT}/")
            body = files.get(name)
            if path.startswith(f"/api/models/{repository}"):
                body = json.dumps(tree if "/tree/" in path else info).encode()
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", str(len(body or b"")))
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header(*(("ETag", tags[name]) if name in tags else ("X-Error-Code", "RepoNotFound")))
            self.end_headers()
            if self.command == "GET" and body is not None:
                downloads.extend([name] * (name in files))
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", downloads
        finally:
            server.shutdown()
