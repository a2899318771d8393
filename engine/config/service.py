"""The settings of the service as a whole."""

from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import BaseModel, Field
from pydantic_settings import NoDecode

from engine.records.launch import LogStyle


class ServerSettings(BaseModel):
    """Server"""

    config: Path | None = Field(
        default=None, description="A TOML file with further settings. Flags and variables override it."
    )
    host: str = Field(
        default="127.0.0.1", description="The address to listen on. Any address but loopback needs a keys file."
    )
    port: int = Field(
        default=8000, ge=0, le=65535, description="The port to listen on. With 0, the server takes any free port."
    )
    data_dir: Path = Field(
        default_factory=lambda: platformdirs.user_data_path("warmloop"),
        description="The folder that holds runs and checkpoints. Only one server may use it at a time. If unset, it "
        "is in the platform's user data folder.",
    )
    served_model_name: str | None = Field(
        default=None,
        description="The name by which clients ask for the model. If unset, it is `base_model`, exactly as written.",
    )
    alias: Annotated[list[str], NoDecode] = Field(
        default_factory=list,
        description="A further name by which clients may ask for the model. The flag can be repeated.",
    )
    extra_model: Annotated[list[str | dict[str, Any]], NoDecode] = Field(
        default_factory=list,
        description="A further base model to serve, as a Hub name or a folder. The flag can be repeated.",
    )
    accept_changed_weights: bool = Field(
        default=False,
        description="Lets stored runs and checkpoints go on although the base weights under their model's name have "
        "changed.",
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info",
        description="The least severe level that is logged. At `info`, each transition of the state machine is one "
        "line.",
    )
    log_format: Literal["text", "json"] = Field(
        default="text", description="The format of the server's and the workers' logs, which go to standard error."
    )

    @property
    def logs(self) -> LogStyle:
        return LogStyle(self.log_level, self.log_format)
