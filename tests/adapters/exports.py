"""Reads what `warmloop export` wrote and printed."""

import re


def files_in(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def gaps_in(printed):
    """The mean gap, the largest gap and the base model's mean gap, from the last line."""
    line = printed.splitlines()[-1]
    assert line.startswith("Gap"), line
    return [float(number) for number in re.findall(r"\d+\.\d+", line)]
