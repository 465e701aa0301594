"""Keeps the user's name and home out of a report that will be made public."""

import contextlib
import os
import pwd
import re


def anonymous(text: str) -> str:
    names = {os.environ.get(variable, "") for variable in ("USER", "LOGNAME", "SUDO_USER")}
    homes = {os.environ.get("HOME", "")}
    with contextlib.suppress(KeyError):  # a container's user may have no entry
        account = pwd.getpwuid(os.getuid())
        names.add(account.pw_name)
        homes.add(account.pw_dir)
    homes |= {os.path.realpath(home) for home in homes if home}
    for home in sorted(filter(None, (home.rstrip("/") for home in homes)), key=len, reverse=True):
        text = re.sub(rf"(?<![\w.-]){re.escape(home)}(?![\w-])", "~", text)
    text = re.sub(r"/home/[^/\s]+", "~", text)
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", "USER", text)
    return text
