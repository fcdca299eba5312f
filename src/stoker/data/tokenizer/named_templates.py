"""A tokenizer's several chat templates, by name, as Transformers keeps and chooses them."""

from pathlib import Path
from typing import Any

DEFAULT, FOR_TOOLS = "default", "tool_use"


def by_name(written: Any) -> dict[str, str]:
    """From the `chat_template` of a Transformers tokenizer, or of its config file."""
    if isinstance(written, list):
        return {entry["name"]: entry["template"] for entry in written}
    return dict(written) if isinstance(written, dict) else {DEFAULT: written} if written else {}


def read_saved(folder: Path, written: Any) -> dict[str, str]:
    """Transformers moves them from the config to files when it saves a folder again."""
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    paths[DEFAULT] = folder / "chat_template.jinja"
    moved = {name: path.read_text("utf-8") for name, path in paths.items() if path.is_file()}
    return by_name(written) | moved


def as_one(templates: dict[str, str]) -> str | None:
    """One template that chooses as Transformers does, so that tools are trained as served."""
    if not {DEFAULT, FOR_TOOLS} <= templates.keys() or templates[DEFAULT] == templates[FOR_TOOLS]:
        return templates.get(DEFAULT)
    # Jinja drops a template's last line break, and the first one after a tag.
    tools, plain = (templates[name].removesuffix("\n") for name in (FOR_TOOLS, DEFAULT))
    return f"{{% if tools %}}\n{tools}{{% else %}}\n{plain}{{% endif %}}"


def to_save(templates: dict[str, str], in_use: str | None) -> str | list[dict[str, str]] | None:
    """All of the base's. Where a run trained with another, Transformers must choose that one."""
    if in_use and in_use != as_one(templates):
        chosen = (DEFAULT, FOR_TOOLS) if FOR_TOOLS in templates else (DEFAULT,)
        templates = templates | dict.fromkeys(chosen, in_use)
    if templates.keys() <= {DEFAULT}:
        return in_use
    return [{"name": name, "template": template} for name, template in templates.items()]
