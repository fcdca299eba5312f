"""Replaces a child program that is not known to be harmless with one that does nothing.

It patches the four ways in which Python starts a program. `subprocess`, `multiprocessing`,
`asyncio`, `os.popen` and `os.spawn*` build on them.
"""

# This module loads before the sandbox is in place, and pathlib must be imported after.
# ruff: noqa: PTH109, PTH118, PTH119, PTH123
import _posixsubprocess
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .overlay import Overlay
from .patching import Patches
from .stops import Stops

# Harmless whatever their arguments.
_READERS = """
    : [ arch base64 basename bzcat cat cksum cmp column comm cut df diff dirname du echo egrep exit
    expr false fgrep file fold free getconf getent grep groups head ibstat ibv_devinfo id jq ldd
    locale ls lsb_release lsblk lscpu lsmod lsof lspci md5sum nl nm nproc objdump od paste pgrep
    printenv printf ps pwd readelf readlink realpath rev rocminfo rocm_agent_enumerator seq sha1sum
    sha256sum sinfo sleep squeue stat sw_vers system_profiler tac tail test tr true tty type ulimit
    uname uptime vm_stat wc which whereis who whoami xzcat zcat zstdcat ffprobe
"""
# Harmless where the arguments, joined by spaces, match.
_QUERIES = {
    "nvidia-smi": r"((-L|-q|-x|-u|-m|topo|nvlink|-s|--status|--list-gpus|-[id] \S+|--id=\S+"
    r"|--(query|format|display)\S*|[\w.]+,?) ?)*",
    "rocm-smi": r"((--show\S+|--json|--csv|-a|-i) ?)*",
    "amd-smi": r"(list|static|metric|version)\b.*",
    "npu-smi": r"info\b.*",
    "git": r"((-C \S+|--no-pager|--git-dir[= ]\S+) )*((rev-parse|rev-list|log|show|diff|diff-index"
    r"|status|describe|ls-files|ls-tree|cat-file|show-ref|merge-base|name-rev|version|check-ignore"
    r"|for-each-ref|remote get-url|config (--\w+ )?(--get\S*|--list|-l))(?!.*--output)( .*)?"
    r"|config [\w.]+|remote( -v)?|(branch|tag)( (--show-current|--list|-[arv]"
    r"|--(contains|points-at) \S+))*|symbolic-ref( --short| -q)* HEAD|lfs version)",
    "hostname": r"(-[fisAI]|--fqdn|--(all-)?ip-address(es)?)?",
    "date": r"(-u ?)?(\+.*)?",
    "ldconfig": r"-p",
    "sysctl": r"(-[na] ?)*[\w. ]*",
    "scontrol": r"show .*",
    "command": r"-v \S+",
    "sort": r"(?!(.* )?(-[a-zA-Z]*o|--o|--compress)).*",
    "uniq": r"(-\w+ ?)*",
    "find": r"(?!.*-(delete|exec|ok|fprint|fls)).*",
    "awk": r"(?!.*(system|[>|]|-[fi])).*",
    "sed": r"(-[nE] )*([\d,$]+[pdq]|s/[^/]*/[^/]*/[gp]?)( [^- ]\S*)*",
    "ffmpeg": r"(?!.*(-y|://))((-[\w:]+( [^- ]\S*)?) )*(-|pipe:1?)",
    "curl": r"((-[sSLfIk]+|--(silent|show-error|location|fail|head)|https?://\S+) ?)+",
    "wget": r"((-q|--quiet|https?://\S+) ?)+",
    **dict.fromkeys(("gzip", "pigz", "bzip2", "xz", "zstd"), r"(-d )?-d?cd?( [^- ]\S*)*"),
}
_OUTPUT_FLAGS = {"curl": "-o", "wget": "-O"}
# These change only the paths that they are given.
_FILE_TOOLS = ("rm", "rmdir", "mkdir", "touch", "mv", "tee", "truncate")
_COMPILER = (
    r"(.+-)?(cc|c\+\+|gcc|g\+\+|clang(\+\+)?|icpx|nvcc|hipcc|ptxas|ld|as|cuobjdump|nvdisasm)"
    r"(-[\d.]+)?"
)
_SHELLS = ("sh", "bash", "dash", "zsh")
_PYTHON = r"python(3(\.\d\d+t?)?)?"

_SHELL = "/bin/sh"
_NOTHING = [_SHELL, "-c", ":"]
_BOOT = f"{__file__.rpartition('/')[0]}/boot"


class CommandPolicy:
    def __init__(
        self, is_open: Callable[[str], bool], environment: Mapping[str, str], folder: str
    ) -> None:
        """`is_open` says whether an absolute path may really be changed."""
        self._is_open, self._environment, self._folder = is_open, environment, folder

    def is_harmless(self, words: Sequence[str]) -> bool:
        name, args = os.path.basename(words[0]), list(words[1:])
        if words[0] == sys.executable or re.fullmatch(_PYTHON, name):
            return _loads_the_sandbox(args)
        if name in _SHELLS:
            return args[:1] == ["-c"] and len(args) > 1 and self.is_harmless_line(args[1])
        if name in ("env", "nohup", "exec", "time", "nice"):
            return self._is_harmless_with_variables(args)
        shebang = self._shebang(words[0])
        if shebang and re.search(r"\bpython", shebang):  # such as torchrun and pip
            return self.is_harmless([*shebang.split(), "script"])
        is_installed = "/" not in words[0] or words[0].startswith(("/usr/", "/bin/", "/sbin/"))
        if not is_installed and (shebang or not words[0].startswith("/")):
            # A program of the user's own may be called anything. Compilers often come wrapped.
            return bool(re.fullmatch(_COMPILER, name)) and self._compiles_inside(args)
        if name in _READERS.split() or (args == ["--version"] and not shebang):
            return True
        if name in _OUTPUT_FLAGS and (flag := _OUTPUT_FLAGS[name]) in args[:-1]:
            output = args.pop(args.index(flag) + 1)
            args.remove(flag)
            if output != "-" and not self._is_writable(output):
                return False
        elif name == "wget":  # It would save in the working folder.
            return False
        if name in _QUERIES:
            return bool(re.fullmatch(_QUERIES[name], " ".join(args), re.DOTALL))
        if name in _FILE_TOOLS:
            return all(re.fullmatch(r"-[rRfpva]+", arg) or self._is_writable(arg) for arg in args)
        if name == "cp":
            options = [arg for arg in args if arg.startswith("-")]
            is_plain = all(re.fullmatch(r"-[rRfpva]+", option) for option in options)
            return is_plain and len(args) > 1 and self._is_writable(args[-1])
        if name == "ninja":  # It builds PyTorch's extensions.
            return self._is_writable(".") and not any(arg[:2] in ("-C", "-f") for arg in args)
        return bool(re.fullmatch(_COMPILER, name)) and self._compiles_inside(args)

    def is_harmless_line(self, line: str) -> bool:
        """A line for the shell is harmless if all its commands and redirections are."""
        if "`" in line or re.search(r"[$<>]\(", line):
            return False
        lexer = shlex.shlex(line.replace("\n", " ; "), posix=True, punctuation_chars=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        try:
            tokens = iter([*lexer, ";"])
        except ValueError:
            return False
        words: list[str] = []
        for token in tokens:
            if token in (";", "&&", "||", "|", "&"):
                if words[:1] == ["cd"] and len(words) == 2:
                    self._folder = "/"  # It may fail, so no relative path is trusted after it.
                elif not self._is_harmless_with_variables(words):
                    return False
                words = []
            elif token in (">", ">>", "&>", ">&", "<"):
                target = next(tokens)
                is_descriptor = token == ">&" and target.isdecimal()
                is_read = token == "<" and target != ";"
                if not (is_descriptor or is_read or self._is_writable(target)):
                    return False
                if words[-1:] in (["1"], ["2"]):
                    words.pop()
            elif token and not token.strip(lexer.punctuation_chars):
                return False
            else:
                words.append(token)
        return True

    def _is_harmless_with_variables(self, words: list[str]) -> bool:
        while words and re.match(r"\w+=", words[0]):
            if words[0].startswith(("PYTHONPATH=", "STOKER_DOCTOR", "PATH=")):
                return False
            words = words[1:]
        return not words or self.is_harmless(words)

    def _is_writable(self, path: str) -> bool:
        if path in ("/dev/null", "/dev/stdout", "/dev/stderr"):
            return True
        path = re.sub(r"^\$TMPDIR\b", lambda _: self._environment.get("TMPDIR", "$"), path)
        is_plain = not re.search(r"^[-~]|[${]", path)
        return is_plain and self._is_open(os.path.join(self._folder, path))

    def _compiles_inside(self, args: list[str]) -> bool:
        following = zip(args, [*args[1:], ""], strict=False)
        outputs = [after for arg, after in following if arg in ("-o", "-MF", "--output-file")]
        outputs += [arg[2:] for arg in args if re.match(r"-o.*[/.]", arg)]
        if outputs:
            return all(map(self._is_writable, outputs))
        has_source = any(not arg.startswith("-") or arg == "-" for arg in args)
        return not has_source or "-E" in args or self._is_writable(".")

    def _shebang(self, program: str) -> str:
        """What follows the `#!` of a script. Empty for any other program."""
        folders = [""] if "/" in program else self._environment.get("PATH", os.defpath).split(":")
        for folder in folders:
            try:
                with open(os.path.join(self._folder, folder, program), "rb") as file:
                    line = file.readline(512)
            except OSError:
                continue
            return os.fsdecode(line[2:]).strip() if line.startswith(b"#!") else ""
        return ""


def _loads_the_sandbox(args: list[str]) -> bool:
    """With -I, -E or -S, Python does not import our sitecustomize."""
    words = iter(args)
    for word in words:
        # "-uWignore" gives the flags "u", the option "W" and its value "ignore".
        if not (flags := re.match(r"-([^cmWX-]*)(.?)(.*)", word, re.DOTALL)):
            break
        if set(flags[1]) & set("IES"):
            return False
        if flags[2] in ("c", "m"):
            break
        if flags[2] in ("W", "X") and not flags[3]:
            next(words, None)
    return True


def install(overlay: Overlay, stops: Stops) -> None:
    guard, wrap = _Guard(overlay, stops), Patches().wrap
    wrap(_posixsubprocess, "fork_exec", guard.fork_exec)
    if hasattr(subprocess := sys.modules.get("subprocess"), "_fork_exec"):
        wrap(subprocess, "_fork_exec", guard.fork_exec)
    wrap(os, "system", guard.system)
    for name in ("execve", "posix_spawn", "posix_spawnp"):
        wrap(os, name, guard.execute)
    wrap(os, "execv", lambda _, path, args: os.execve(path, args, os.environ))


class _Guard:
    def __init__(self, overlay: Overlay, stops: Stops) -> None:
        self._overlay, self._stops = overlay, stops
        self._variables = {k: v for k, v in os.environ.items() if k.startswith("STOKER_DOCTOR_")}

    def fork_exec(self, original: Any, args: Any, candidates: Any, *rest: Any) -> Any:
        close, keep, folder, pairs, *others = rest
        requested = None if pairs is None else dict(pair.split(b"=", 1) for pair in pairs)
        environment = self._with_the_sandbox(requested)
        folder_name = os.path.join(os.getcwd(), os.fsdecode(folder or ""))
        runnable = [c for c in candidates if _can_run(os.path.join(folder_name, os.fsdecode(c)))]
        # A program that is not there fails as it always does.
        if runnable and not self._allows([runnable[0], *args[1:]], environment, folder_name):
            args, candidates, folder = _NOTHING, (_SHELL.encode(),), None
        pairs = [os.fsencode(f"{name}={value}") for name, value in environment.items()]
        return original(args, candidates, close, keep, folder, pairs, *others)

    def system(self, original: Any, command: Any) -> Any:
        environment = self._with_the_sandbox(None)
        if not self._allows([_SHELL, "-c", command], environment, os.getcwd()):
            return original(":")
        lost = [f"{k}={v}" for k, v in environment.items() if os.environ.get(k) != v]
        return original(f"export {shlex.join(lost)}; {os.fsdecode(command)}" if lost else command)

    def execute(self, original: Any, path: Any, argv: Any, env: Any, **options: Any) -> Any:
        environment = self._with_the_sandbox(env)
        is_there = "/" not in os.fsdecode(path) or _can_run(path)
        if is_there and not self._allows([path, *argv[1:]], environment, os.getcwd()):
            path, argv = _SHELL, _NOTHING
        return original(path, argv, environment, **options)

    def _with_the_sandbox(self, requested: Mapping[Any, Any] | None) -> dict[str, str]:
        """A Python child loads the sandbox even if the script gives it another environment."""
        pairs = (os.environ if requested is None else requested).items()
        environment = {os.fsdecode(k): os.fsdecode(v) for k, v in pairs} | self._variables
        if (path := environment.get("PYTHONPATH", "")).partition(":")[0] != _BOOT:
            environment["PYTHONPATH"] = f"{_BOOT}:{path}" if path else _BOOT
        return environment

    def _allows(self, command: Sequence[Any], environment: dict[str, str], folder: str) -> bool:
        words = list(map(os.fsdecode, command))
        policy = CommandPolicy(self._overlay.is_open_to_native_code, environment, folder)
        if policy.is_harmless(words):
            return True
        shown = shlex.join([words[0].rpartition("/")[2], *words[1:]])
        self._stops.add("program", words[2] if words[:2] == _NOTHING[:2] and words[2:] else shown)
        return False


def _can_run(path: Any) -> bool:
    """Whether it is executable on the real disk, which still has what the script has deleted."""
    return bool(sys.modules["posix"].access(path, os.X_OK))
