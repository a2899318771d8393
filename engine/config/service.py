"""The settings of the service as a whole."""

from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import BaseModel, Field
from pydantic_settings import NoDecode

from engine.records.launch import LogStyle


class ServerSettings(BaseModel):
    """Server"""

    config: Path | None = Field(default=None, description="A TOML file of further settings.")
    host: str = Field(default="127.0.0.1", description="Beyond loopback, a keys file is required.")
    port: int = Field(default=8000, ge=0, le=65535, description="0 takes any free port.")
    data_dir: Path = Field(
        default_factory=lambda: platformdirs.user_data_path("warmloop"),
        description="Runs and checkpoints; one server per folder. Unset: the platform's user data folder.",
    )
    served_model_name: str | None = Field(
        default=None, description="The name that clients give the model. Unset: `base_model`, exactly as written."
    )
    alias: Annotated[list[str], NoDecode] = Field(
        default_factory=list, description="A further name that clients may give the model. Can be repeated."
    )
    extra_model: Annotated[list[str | dict[str, Any]], NoDecode] = Field(
        default_factory=list, description="A further base model to serve: Hub name or folder. Can be repeated."
    )
    accept_changed_weights: bool = Field(
        default=False, description="Let the runs and checkpoints under that name go on with other base weights."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="At `info`, every transition is one line."
    )
    log_format: Literal["text", "json"] = Field(
        default="text", description="Of the server's and the workers' log lines, on standard error."
    )

    @property
    def logs(self) -> LogStyle:
        return LogStyle(self.log_level, self.log_format)
