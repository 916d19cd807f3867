"""A stdio MCP server written against the wire protocol, so that it starts fast and can misbehave.

It lists two tools a page. Arguments: `mute` never answers; `endless` has no last page.
"""

import json
import os
import subprocess
import sys
import threading
import time

writing, calls = threading.Lock(), []


def text(value):
    return {"content": [{"type": "text", "text": str(value)}]}


def count():
    calls.append(None)
    return text(len(calls))


def leave_child():
    return text(subprocess.Popen(["sleep", "600"], stdin=subprocess.DEVNULL).pid)


def die():
    print("last words", os.environ.get("API_KEY", ""), file=sys.stderr, flush=True)
    os._exit(3)


def chatter():
    print("not JSON", os.environ.get("API_KEY", ""), flush=True)
    return text("done")


TOOLS = {
    "pid": lambda: text(os.getpid()),
    "echo": lambda text_: text(text_),
    "reply": lambda result: result,
    "getenv": lambda name: text(os.environ.get(name)),
    "cwd": lambda: text(os.getcwd()),
    "hang": lambda: time.sleep(600),
    "block": lambda: time.sleep(600),
    "count": count,
    "leave_child": leave_child,
    "die": die,
    "chatter": chatter,
}


def listed(name):
    code = TOOLS[name].__code__
    names = [each.rstrip("_") for each in code.co_varnames[: code.co_argcount]]
    schema = {"type": "object", "properties": {each: {} for each in names}, "required": names}
    return {"name": name, "inputSchema": schema}


def outcome(method, params):
    if method == "initialize":
        info = {"name": "wire", "version": "1"}
        return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}
    if method == "tools/list":
        start = int(params.get("cursor", 0))
        more = start + 2 < len(TOOLS) or "endless" in sys.argv
        page = {"tools": [listed(name) for name in list(TOOLS)[start : start + 2]]}
        return page | ({"nextCursor": str(start + 2)} if more else {})
    if method == "tools/call":
        return TOOLS[params["name"]](*params["arguments"].values())
    return None


def answer(request):
    result = outcome(request["method"], request.get("params") or {})
    refusal = {"error": {"code": -32601, "message": "Method not found"}}
    reply = refusal if result is None else {"result": result}
    with writing:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" not in request or "mute" in sys.argv:
            continue
        if request["method"] == "tools/call" and request["params"]["name"] != "block":
            threading.Thread(target=answer, args=[request], daemon=True).start()
        else:
            answer(request)
