"""The `store` section of the config."""

import re

from pydantic import Field, field_validator

from rollbook_core.config import Section

_USER_AND_SECRET = re.compile(r"(://[^:/]*):.*@", re.DOTALL)
_SECRET_PARAMETER = re.compile(r"((?:password|secret|token)\w*=)[^&\s]*", re.IGNORECASE)


class StoreSettings(Section):
    database_url: str | None = Field(
        None, repr=False, description="`postgresql://…`. Unset: SQLite in `run.dir`."
    )
    blob_url: str | None = Field(
        None, repr=False, description="`minio://…`, `s3://…` or a folder. Unset: in `run.dir`."
    )
    lease_seconds: float = Field(
        20, ge=1, description="A worker that is silent for this long loses its work to others."
    )
    patience_seconds: float = Field(
        600, ge=1, description="How long a live run waits for a database or bucket that is away."
    )

    @field_validator("blob_url")
    @classmethod
    def _is_url_or_folder(cls, url: str | None) -> str | None:
        if url and "://" not in url and re.search(r"^[^/]*[:@]|:.*@", url):
            raise ValueError("this looks like a bucket without its scheme. Begin it with minio://.")
        return url


def redact(url: str) -> str:
    """Return a URL fit for a message or a row, even if it is malformed."""
    return _SECRET_PARAMETER.sub(r"\1***", _USER_AND_SECRET.sub(r"\1:***@", url))
