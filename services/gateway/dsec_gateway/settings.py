"""The operator's settings. The gateway has no credential of its own."""

from aiohttp import web
from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from dsec_schemas.network import Rules


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="DSEC_GATEWAY_")

    bus: str = Field(validation_alias="DSEC_URL")
    certificate: str | None = Field(None, validation_alias="DSEC_TLS_CERT")
    key: str | None = Field(None, validation_alias="DSEC_TLS_KEY")
    network: Rules = []
    """For an E2B sandbox that says nothing about its network, and for template builds."""


SETTINGS = web.AppKey("settings", Settings)
