"""Reads compiler options in nvcc's and clang's spellings, so that each backend can take both."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hsastream.errors import CompileError

_SWITCHES = ("-fmad", "-ftz", "-prec-div", "-prec-sqrt")  # nvcc's, which are true or false
# The options that take a value, under the spelling that we go by.
_VALUED = {
    "-D": ("--define-macro",),
    "-U": ("--undefine-macro",),
    "-I": ("--include-path", "--include-directory"),
    "-isystem": ("--system-include",),
    "-iquote": (),
    "-idirafter": ("--include-directory-after",),
    "-include": ("--pre-include", "--include"),
    "-imacros": ("--imacros",),
    "-std": ("--std",),
    **{name: (f"-{name}",) for name in _SWITCHES},
}
FOLDER_OPTIONS = ("-iquote", "-I", "-isystem", "-idirafter")  # in the order of the search
_JOINED = ("-D", "-U", "-imacros", *FOLDER_OPTIONS)
_OLD_STANDARDS = ("98", "03", "0x", "11", "1y", "14", "1z")
# The vendors' headers and ours read these macros as settings.
_SETTING = re.compile(r"_[A-Z_]|NDEBUG$|(HS|HIP|CUDA|CCCL|LIBCUDACXX|CUB|THRUST)_")

# Unlike -ffast-math, nvcc's fast math keeps infinities, NaNs and the order of sums.
_NVCC_FAST_MATH = ("-freciprocal-math", "-ffp-contract=fast")
FOR_CLANG: Mapping[str, Sequence[str]] = {
    **dict.fromkeys(("--use_fast_math", "-use_fast_math"), _NVCC_FAST_MATH),
    **dict.fromkeys(("-lineinfo", "--generate-line-info", "-gline-tables-only"), ("-g1",)),
    **dict.fromkeys(("-G", "--device-debug"), ("-g",)),
    "-fmad=false": ("-ffp-contract=off",),
    "-fmad=true": ("-ffp-contract=fast",),
    "-prec-div=true": ("-fno-reciprocal-math",),
    # These are the default, or only allow a result to be less exact.
    **dict.fromkeys(("-ftz=false", "-prec-sqrt=true"), ()),
    **dict.fromkeys(("-ftz=true", "-prec-div=false", "-prec-sqrt=false"), ()),
}
FOR_NVRTC: Mapping[str, Sequence[str]] = {
    # NVRTC always optimises, and refuses the flags that ask other compilers to.
    **dict.fromkeys(("-O1", "-O2", "-O3"), ()),
    **dict.fromkeys(("-g", "-g1", "-gline-tables-only"), ("-lineinfo",)),
    "-ffast-math": ("--use_fast_math",),
    "-ffp-contract=off": ("-fmad=false",),
    "-ffp-contract=fast": ("-fmad=true",),
}
# These ask nvcc for what every backend does anyway.
_NEEDLESS = re.compile(r"--?(expt-relaxed-constexpr|(expt-)?extended-lambda)")


def split(options: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Each option that takes a value, in one spelling and with the value. The rest have None."""
    remaining = iter(options)
    for option in remaining:
        head, *tail = re.split("[= ]", option, maxsplit=1)
        name = next((name for name, long in _VALUED.items() if head in (name, *long)), None)
        if name is not None:
            value = tail[0] if tail else next(remaining, "")
            if not value.strip():
                raise CompileError(f"the option {head} needs a value")
            yield name, value.strip()
        elif name := next((name for name in _JOINED if option.startswith(name)), None):
            yield name, option.removeprefix(name)
        else:
            yield option, None


@dataclass
class Options:
    """Macros and forced includes are directives, which follow the built-in headers.

    On the command line, a macro such as `T` would break those.
    """

    flags: list[str] = field(default_factory=list)
    folders: list[tuple[str, str]] = field(default_factory=list)  # each with its option
    # The -D and -U that headers are to see, each as an option and as directives.
    settings: list[tuple[str, str]] = field(default_factory=list)
    macros: dict[str, str] = field(default_factory=dict)  # the rest, as directives by name
    opening: str = ""  # goes just before the source

    @property
    def closing(self) -> str:
        """Goes between the source and any code of ours."""
        return "".join(f"#undef {name}\n" for name in self.macros)

    def shield(self, header: str) -> str:
        """The header's text, out of reach of the macros."""
        if not self.macros or not header.strip():
            return header
        push, pop = (
            "".join(f'#pragma {verb}_macro("{name}")\n' for name in self.macros)
            for verb in ("push", "pop")
        )
        return f"{push}{self.closing}#line 1\n{header}\n{pop}"

    def folder_flags(self) -> list[str]:
        """For GCC and clang."""
        return [option + folder for option, folder in self.folders]


def parse(options: Sequence[str], spellings: Mapping[str, Sequence[str]]) -> Options:
    parsed, forced = Options(), ""
    switches: dict[str, str] = {}
    for name, value in split(options):
        if value is None:
            if name in spellings:
                parsed.flags += [each for each in spellings[name] if each not in parsed.flags]
            elif not _NEEDLESS.fullmatch(name):
                parsed.flags.append(name)
        elif name in _SWITCHES:
            if value not in ("true", "false"):
                raise CompileError(f"the option {name} is true or false, not {value!r}")
            switches[name] = f"{name}={value}"
        elif name in FOLDER_OPTIONS:
            parsed.folders.append((name, value))
        elif name in ("-D", "-U"):
            _add_macro(parsed, name, value)
        elif name == "-include":
            forced += f'#include "{Path(value).absolute() if Path(value).is_file() else value}"\n'
        elif name == "-std":
            parsed.flags.append(f"-std={_standard(value)}")
        else:
            parsed.flags += [name, value]
    for switch in switches.values():  # last, since they outrank fast math
        parsed.flags += spellings.get(switch, [switch])
    parsed.opening += forced
    return parsed


def _add_macro(parsed: Options, option: str, value: str) -> None:
    head, equals, body = value.partition("=")
    name = head.partition("(")[0]
    if not name.isidentifier() or "\n" in value:
        raise CompileError(f"expected a macro such as -DN=4 on one line, not {option + value!r}")
    directives = f"#undef {name}\n"
    if option == "-D":
        directives += f"#define {head} {body if equals else 1}\n"
    if _SETTING.match(name):
        parsed.settings.append((option + value, directives))
    else:
        parsed.opening += directives
        parsed.macros[name] = directives


def _standard(name: str) -> str:
    """The built-in headers need C++17, which also compiles what was written for earlier ones."""
    dialect, plus, year = name.partition("++")
    return dialect + plus + ("17" if year in _OLD_STANDARDS else year.replace("2a", "20"))
