"""`warmloop keys` edits the keys file, which a running server then reads again."""

import argparse
import sys

from pydantic import ValidationError

from engine.api.common.keys_file import add_user, close_to_strangers, revoke_user
from engine.cli.flags import add_settings, config_from, flag, placeholder
from engine.records.errors import UserError
from engine.scheduling.accounts.allowances import Allowance

# This prefix keeps a user's quota apart from the server's setting of the same name.
_OWN = "own_"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    add = actions.add_parser("add", help="Make a key for a new or revoked user, and print it.")
    revoke = actions.add_parser("revoke", help="Make a user's key stop working. What they stored stays.")
    for action in (add, revoke):
        action.add_argument("name", help="The user.")
        add_settings(action, only=["api_keys_file"])
    add.add_argument("--admin", action=argparse.BooleanOptionalAction, help="Whether they may operate the server.")
    for name, field in Allowance.model_fields.items():
        kind = argparse.BooleanOptionalAction if field.annotation is bool else "store"
        add.add_argument(flag(name), dest=_OWN + name, action=kind, help=field.description).metavar = placeholder(field)


def run(arguments: argparse.Namespace) -> None:
    file = config_from(arguments).api_keys_file
    name = arguments.name.strip()
    if file is None:
        raise UserError("no keys file is named: pass --api-keys-file, or the server's --config")
    if arguments.action == "add":
        print(add_user(file, name, _fields(arguments)))
        print(f"That is the key of {name}. A server that uses {file} takes it within seconds.", file=sys.stderr)
        if close_to_strangers(file):
            notice = "was open to every account, and is now its owner's alone: see that the server can read it"
            print(f"{file} {notice}.", file=sys.stderr)
    else:
        revoke_user(file, name)
        print(f"Revoked the key of {name}. `warmloop runs` shows what they still have running.")


def _fields(arguments: argparse.Namespace) -> dict[str, object]:
    given = {name: value for name in Allowance.model_fields if (value := getattr(arguments, _OWN + name)) is not None}
    try:
        fields = Allowance.model_validate(given).model_dump(exclude_unset=True)
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(f"{flag(str(fault['loc'][0]))} is {fault['input']!r}: {fault['msg']}") from None
    return fields if arguments.admin is None else {"admin": arguments.admin, **fields}
