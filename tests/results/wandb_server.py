"""As much of wandb's server as its client needs, on this machine's loopback address."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class Server(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.deleted, self.views = {}, set(), []
        self.silent_from, self.silent, self.closing = None, False, threading.Event()
        self.on_silence = lambda: None
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client that was ended has closed its connection."""

    def delete(self, run):
        self.deleted.add(self.runs.pop(run.id).id)

    def graphql(self, name, query, given):
        if "upsertBucket" in query:
            return self.upsert(given)
        if name == "Runs":
            group = json.loads(given["filters"])["group"]
            own = [run for run in self.runs.values() if run.project == given["project"]]
            edges = [{"node": listed(run), "cursor": run.id} for run in own if run.group == group]
            page = {"edges": edges, "pageInfo": {"endCursor": None, "hasNextPage": False}}
            project = {"runCount": len(edges), "readOnly": False, "runs": page}
            return {"data": {"project": project if own else None}}
        if "upsertView" in query:
            self.views.append(given)
            view = {"id": "view", "name": given["name"]}
            return {"data": {"upsertView": {"view": view, "inserted": True}}}
        if "viewer" in query:
            teams = {"edges": []}
            viewer = {"id": "me", "entity": "team", "username": "me", "flags": "{}", "teams": teams}
            return {"data": {"viewer": viewer, "serverInfo": {"features": []}}}
        if "createRunFiles" in query:
            return {"data": {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": []}}}
        if "createArtifact(" in query:  # it has every table already
            artifact = {"id": "a", "state": "COMMITTED", "artifactSequence": {}}
            return {"data": {"createArtifact": {"artifact": artifact}}}
        return {"data": {"project": {"internalId": "p", "artifact": None}}}

    def upsert(self, given):
        name = given.get("name") or given["id"]
        if name in self.deleted:
            return {"errors": [{"message": f"run {name} was previously created and deleted"}]}
        fresh = SimpleNamespace(id=name, summary={}, history=[], exit=None)
        run = self.runs.setdefault(name, fresh)
        for key in ("project", "groupName", "displayName", "jobType", "sweep", "tags"):
            own = key.removesuffix("Name")
            setattr(run, own, given.get(key) or getattr(run, own, None))
        project = {"name": run.project, "entity": {"name": "team"}}
        bucket = {"id": name, "name": name, "displayName": run.display, "project": project}
        return {"data": {"upsertBucket": {"bucket": bucket, "inserted": run is fresh}}}

    def stream(self, run, given):
        files = {k: list(map(json.loads, v["content"])) for k, v in given.get("files", {}).items()}
        run.history += files.get("wandb-history.jsonl", [])
        run.summary = files.get("wandb-summary.json", [run.summary])[-1]
        run.exit = given.get("exitcode", run.exit)
        return {}


def listed(run):
    about = {"id": run.id, "name": run.id, "projectId": 1, "state": "finished", "sweepName": None}
    return about | {
        "config": "{}",
        "systemMetrics": "{}",
        "summaryMetrics": json.dumps(run.summary),
    }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        given = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
        query = given.get("query", "")
        name = re.search(r"(?:query|mutation)\s*(\w*)", query)[1] if query else "file_stream"
        server.silent |= server.silent_from in (name, "the start")
        if server.silent:
            server.on_silence()
            server.closing.wait()
            return
        if query:
            answer = server.graphql(name, query, given.get("variables") or {})
        else:
            answer = server.stream(server.runs[self.path.split("/")[-2]], given)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *arguments):
        pass
