"""Where a model's code runs, and its limits. A reward and the `python` tool each have their own."""

from typing import Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from rollbook_core.net.chat_api.addresses import is_http_url
from rollbook_core.net.chat_api.settings import BearerToken, SecretSection


class SandboxSettings(SecretSection):
    url: str | None = Field(
        None, description="A SandboxFusion server. Unset: bubblewrap, on the worker's machine."
    )
    api_key: BearerToken = Field(None, description="Bearer token for `url`. Never stored.")
    max_memory_mb: int = Field(1024, ge=64, le=2**20, description="For all of a run's processes.")
    max_processes: int = Field(16, ge=4, le=4096, description="Of a run, threads included.")
    max_disk_mb: int = Field(64, ge=1, le=2**20, description="Files that a run may keep in `/tmp`.")
    max_output_mb: int = Field(4, ge=1, le=1024, description="What a run may print.")
    packages: list[str] = Field(
        ["numpy"], description="Installed packages that code may import, with what they require."
    )
    max_concurrency: int | None = Field(
        None, ge=1, description="Runs at once, in each worker. Unset: one a core, or 16 with `url`."
    )

    @field_validator("url")
    @classmethod
    def _is_plain_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if not is_http_url(url):
            raise ValueError("must be a URL such as http://127.0.0.1:8080")
        if "@" in (parts := urlsplit(url)).netloc or parts.query:
            raise ValueError("is stored with the run, so it may hold no user or query; use api_key")
        return url

    @model_validator(mode="after")
    def _options_suit_the_place(self) -> Self:
        if self.url:
            unless = "url is unset: a server has its own"
            self.refuse_idle(["max_processes", "max_disk_mb", "packages"], unless)
        else:
            self.refuse_idle(["api_key"], "url is set")
        return self
