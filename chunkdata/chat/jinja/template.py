"""A chat template, compiled in a sandbox that offers what transformers' does."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, ClassVar

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.utils
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from chunkdata.chat.jinja.literals import find_literals
from chunkdata.errors import BadSample, ChunkDataError

# Today's date in a prompt would change the ids between a run and its resume.
CLOCK = datetime(2026, 1, 1)
_REMEDY = "Mend the row, or use the tokenizer or chat_template= of a model made for such data."
_DICT_ATTRIBUTES = frozenset(dir(dict))


class _GenerationTag(jinja2.ext.Extension):
    """Accepts `{% generation %}` blocks. Masks do not rely on them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


class _Sandbox(ImmutableSandboxedEnvironment):
    """The stock rules, sooner: reading attributes is most of a template's work."""

    _verdicts: ClassVar[dict[tuple[type, str], bool]] = {}

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = (type(obj), attr)
        if key not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


class _Namespace(jinja2.utils.Namespace):
    """Takes no names such as `__html__`, which Python code outside the sandbox would call."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}")
        jinja2.utils.Namespace.__setitem__(self, name, value)


class _Dict:
    """`dict` itself would offer the methods that change one."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


def _raise_exception(message: str) -> None:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class Template:
    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        sandbox = _Sandbox(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, jinja2.ext.loopcontrols],
        )
        sandbox.filters["tojson"] = _tojson
        del sandbox.filters["random"], sandbox.globals["lipsum"]  # a resume must see the same text
        sandbox.globals |= {
            "raise_exception": _raise_exception,
            "namespace": _Namespace,
            "dict": _Dict(),
        }
        sandbox.globals["strftime_now"] = lambda pattern: CLOCK.strftime(pattern)
        try:
            tree = sandbox.parse(source)
            self.variables = {name.name for name in tree.find_all(nodes.Name)}
            self.literals = find_literals(tree)
            self._compiled = sandbox.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise ChunkDataError(
                f"The chat template is not valid Jinja: {error.message} (line {error.lineno}). "
                "Mend it, or pass another as chat_template=."
            ) from error
        self._named_tokens = named_tokens

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[Any] | None,
        config: dict[str, Any],
        generation_prompt: bool,
    ) -> str:
        given = {"messages": messages, "tools": tools, "add_generation_prompt": generation_prompt}
        try:
            return self._compiled.render({"documents": None} | self._named_tokens | config | given)
        except Exception as error:  # a template is a program, and can fail in any way
            raise refusal(f"rejects this conversation ({type(error).__name__}: {error})") from None


def refusal(cause: str) -> BadSample:
    return BadSample(f"The chat template {cause}. {_REMEDY}", "chat_template")
