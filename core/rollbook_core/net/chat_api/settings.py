"""Which models to ask, and how often to retry."""

from typing import Annotated, Any
from urllib.parse import parse_qs, urlsplit

from pydantic import AfterValidator, ConfigDict, Field, SecretStr, field_validator, model_validator

from rollbook_core.config import Section
from rollbook_core.net.chat_api.addresses import is_http_url


def _fits_a_header(key: SecretStr | None) -> SecretStr | None:
    text = key.get_secret_value().strip() if key else ""
    if not (text.isascii() and text.isprintable()):
        raise ValueError("must be one line of ASCII")
    return SecretStr(text) if text else None


BearerToken = Annotated[SecretStr | None, AfterValidator(_fits_a_header)]


class SecretSection(Section):
    """A section that may hold secrets, so its errors quote no input."""

    model_config = ConfigDict(hide_input_in_errors=True)


class Endpoint(SecretSection):
    base_url: str = Field(description="An OpenAI-compatible API, as `http://127.0.0.1:8000/v1`.")
    model: str = Field(min_length=1, description="The model's name at that API.")
    api_key: BearerToken = Field(None, description="Its key, if it needs one.")

    @field_validator("base_url")
    @classmethod
    def _is_plain_url(cls, url: str) -> str:
        if not is_http_url(url.strip()):
            raise ValueError("must be a URL such as http://127.0.0.1:8000/v1")
        parts = urlsplit(url)
        if "@" in parts.netloc or parse_qs(parts.query, True).keys() - {"api-version"}:
            raise ValueError(
                "is stored with the run, so it may hold no user or query but Azure's api-version; "
                "use api_key"
            )
        return url


class ChatSettings(SecretSection):
    models: list[Endpoint] = Field(
        min_length=1, description="Tried in order. One model's keys may stand in place of the list."
    )
    max_retries: int = Field(5, ge=1, description="Attempts with each model.")
    retry_delay: float = Field(1, ge=0, description="Seconds before the second attempt.")
    backoff_factor: float = Field(2, ge=1, description="Each delay is this many times the last.")
    max_concurrency: int = Field(16, ge=1, description="Requests in flight, for each replica.")
    extra_body: dict[str, Any] = Field({}, description="Added to each request, as `max_tokens`.")

    @model_validator(mode="before")
    @classmethod
    def _from_one_model(cls, value: object) -> object:
        if not isinstance(value, dict) or "models" in value:
            return value
        one = {key: each for key, each in value.items() if key in Endpoint.model_fields}
        rest = {key: each for key, each in value.items() if key not in one}
        return rest | {"models": [one]} if one else value
