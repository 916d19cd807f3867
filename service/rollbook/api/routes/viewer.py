"""The viewer's static files. They hold nothing of any run, so they need no token."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Response

router = APIRouter(include_in_schema=False)

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FOLDER = Path(__file__).parents[2] / "viewer"
_FILES = {file.name: file for file in _FOLDER.iterdir() if file.suffix in _TYPES}
# With Trusted Types and no policy, the browser itself refuses to parse any string as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@router.get("/")
def page() -> Response:
    return asset("index.html")


@router.get("/viewer/{name}")
def asset(name: str) -> Response:
    if (file := _FILES.get(name)) is None:
        raise HTTPException(404, "The viewer has no such file.")
    return Response(file.read_bytes(), media_type=_TYPES[file.suffix], headers=_HEADERS)
