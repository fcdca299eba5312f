"""Which commands are known to upload nothing, and to change nothing outside the sandbox."""

# This is loaded before pathlib.
# ruff: noqa: PTH118, PTH119, PTH123
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence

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


class Judge:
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
        first_line = self._first_line(words[0])
        if first_line and re.search(r"\bpython", first_line):  # such as torchrun and pip
            return self.is_harmless([*first_line.split(), "script"])
        is_installed = "/" not in words[0] or words[0].startswith(("/usr/", "/bin/", "/sbin/"))
        if not is_installed and (first_line or not words[0].startswith("/")):
            # A program of the user's own may be called anything. Compilers often come wrapped.
            return bool(re.fullmatch(_COMPILER, name)) and self._compiles_inside(args)
        if name in _READERS.split() or (args == ["--version"] and not first_line):
            return True
        if name in _OUTPUT_FLAGS and (flag := _OUTPUT_FLAGS[name]) in args[:-1]:
            output = args.pop(args.index(flag) + 1)
            args.remove(flag)
            if output != "-" and not self._is_inside(output):
                return False
        elif name == "wget":  # It would save in the working folder.
            return False
        if name in _QUERIES:
            return bool(re.fullmatch(_QUERIES[name], " ".join(args), re.DOTALL))
        if name in _FILE_TOOLS:
            return all(re.fullmatch(r"-[rRfpva]+", arg) or self._is_inside(arg) for arg in args)
        if name == "cp":
            options = [arg for arg in args if arg.startswith("-")]
            is_plain = all(re.fullmatch(r"-[rRfpva]+", option) for option in options)
            return is_plain and len(args) > 1 and self._is_inside(args[-1])
        if name == "ninja":  # It builds PyTorch's extensions.
            return self._is_inside(".") and not any(arg[:2] in ("-C", "-f") for arg in args)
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
                if not (is_descriptor or is_read or self._is_inside(target)):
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

    def _is_inside(self, path: str) -> bool:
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
            return all(map(self._is_inside, outputs))
        has_source = any(not arg.startswith("-") or arg == "-" for arg in args)
        return not has_source or "-E" in args or self._is_inside(".")

    def _first_line(self, program: str) -> str:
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
        if not (flags := re.match(r"-([^cmWX-]*)(.?)(.*)", word, re.DOTALL)):
            break
        if set(flags[1]) & set("IES"):
            return False
        if flags[2] in ("c", "m"):
            break
        if flags[2] in ("W", "X") and not flags[3]:
            next(words, None)
    return True
