"""Messages in the user's language, in the manner of gettext.

The code holds each message in English, as a `str.format` template. `locale/zh/*.toml` gives the
Chinese for each template. `tests/test_i18n.py` finds any message that lacks its translation.
"""

import contextlib
import functools
import tomllib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

LANGUAGES = ("en", "zh")
LOCALE = Path(__file__).with_name("locale")
_language = ContextVar("language", default="en")


class Message(str):
    """A message that is translated later, when it is shown.

    As a string it is the English, so what is logged or stored never depends on `--lang`. Values
    that are messages themselves are translated with it, and so is the result of `+` or `join`.
    """

    template: str
    values: dict[str, Any]

    def __new__(cls, template: str = "", /, **values: Any) -> "Message":
        """With no values, the template is taken as it is, braces and all."""
        if isinstance(template, Message):
            return template
        values = {
            name: message_of(v) if isinstance(v, Exception) else v for name, v in values.items()
        }
        message = super().__new__(cls, template.format(**values) if values else template)
        message.template, message.values = template, values
        return message

    def in_language(self, lang: str) -> str:
        if lang == "en":
            return str(self)
        template = catalogue(lang).get(self.template, self.template)
        values = {name: translated(value, lang) for name, value in self.values.items()}
        return template.format(**values) if values else template

    def translated(self) -> str:
        return self.in_language(_language.get())

    def __add__(self, other: str) -> "Message":
        return Message().join([self, other])

    def __radd__(self, other: str) -> "Message":
        return Message().join([other, self])

    def join(self, parts: Iterable[str]) -> "Message":
        values = {f"part{n}": part for n, part in enumerate(parts)}
        template = "{separator}".join(f"{{{name}}}" for name in values)
        return Message(template, separator=self, **values)


def tr(template: str, /, **values: Any) -> str:
    """Translates a message now, for text that is printed at once and never stored."""
    return Message(template, **values).translated()


def translated(value: Any, lang: str | None = None) -> Any:
    """Translates a `Message`, by default into the current language. Other values pass through."""
    return value.in_language(lang or _language.get()) if isinstance(value, Message) else value


def message_of(error: BaseException) -> str:
    """Like `str(error)`, but a `Message` stays one, and so can still be translated."""
    return error.args[0] if error.args and isinstance(error.args[0], Message) else str(error)


def current_language() -> str:
    return _language.get()


@contextlib.contextmanager
def language(lang: str) -> Iterator[None]:
    """Sets the language of everything that is shown, and of any error that leaves the block."""
    token = _language.set(lang)
    try:
        yield
    except Exception as error:
        if lang != "en" and isinstance(message := message_of(error), Message):
            error.args = (message.translated(),)
        raise
    finally:
        _language.reset(token)


@functools.cache
def catalogue(lang: str) -> dict[str, str]:
    """Each English template's translation."""
    texts = (path.read_text("utf-8") for path in sorted((LOCALE / lang).glob("*.toml")))
    return {english: ours for text in texts for english, ours in tomllib.loads(text).items()}
