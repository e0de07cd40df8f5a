"""Jinja as transformers sets it up, with a pinned clock and with limits on time and size."""

import json
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, ClassVar

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.runtime
import jinja2.utils
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from chunkdata.errors import ChunkDataError

# Today's date in a prompt would change the ids between a run and its resume.
CLOCK = datetime(2026, 1, 1)
_DICT_ATTRIBUTES = frozenset(dir(dict))
# A render takes a few milliseconds of these. It is CPU time, so a busy machine does not use it up.
MOST_SECONDS = 5.0
# The longest text or list that a template may grow, and the most bits in a number.
_MOST_ITEMS, _MOST_BITS = 1 << 27, 1 << 16


class Overrun(ChunkDataError):
    """No BadSample: which rows are skipped must not depend on a machine's speed."""


def _overrun(cause: str) -> Overrun:
    return Overrun(
        f"The chat template {cause}, so it may never end. Mend its loops and macros, or pass "
        "another as chat_template=."
    )


class _Deadline:
    """Of one render. The template itself asks, since nothing else can stop a thread."""

    def __init__(self, messages: int) -> None:
        # Some stock templates look at all messages for each of them.
        self._seconds = MOST_SECONDS + (messages / 300) ** 2
        self._earliest = time.monotonic() + self._seconds  # a much cheaper clock
        self._end = time.thread_time() + self._seconds

    def check(self) -> None:
        if time.monotonic() > self._earliest and time.thread_time() > self._end:
            raise _overrun(f"has spent over {self._seconds:.0f} seconds on one conversation")


@jinja2.pass_context
def _check_deadline(context: jinja2.runtime.Context, _: None) -> None:
    context.parent["<deadline>"].check()


def _add_deadline_checks(tree: nodes.Template) -> None:
    """To every body that can run more than once."""
    bodies = (nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)
    for node in list[Any](tree.find_all(bodies)):
        check = nodes.Filter(nodes.Const(None), "check_deadline", [], [], None, None)
        node.body.insert(0, nodes.ExprStmt(check).set_lineno(node.lineno))
    tree.set_environment(tree.environment)  # type: ignore[arg-type]


def _end_idle_loops(tree: nodes.Template) -> None:
    """Adds the `break` that templates do without, as in `{% if not ns.found %}` around a body.

    A pass that does nothing, by a test that does not look at the item, leaves all later passes
    nothing to do either. Gemma 4 scans to the end for each message, which takes quadratic time.
    """
    for loop in tree.find_all(nodes.For):
        if len(loop.body) != 1 or loop.else_ or loop.test or loop.recursive:
            continue
        if not isinstance(choice := loop.body[0], nodes.If):
            continue
        flag = choice.test.node if isinstance(choice.test, nodes.Not) else choice.test
        if not isinstance(flag, nodes.Getattr) or not isinstance(flag.node, nodes.Name):
            continue
        if not isinstance(loop.target, nodes.Name) or flag.node.name in (loop.target.name, "loop"):
            continue
        if not choice.body:
            choice.body = [nodes.Break(lineno=choice.lineno)]
        elif not choice.elif_ and not choice.else_:
            choice.else_ = [nodes.Break(lineno=choice.lineno)]


def _check_size(size: float, limit: int = _MOST_ITEMS) -> None:
    if size > limit:
        raise _overrun("builds a text, list or number of enormous size")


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
    intercepted_binops = frozenset({"*", "**"})  # one of these alone can outlast any deadline

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            _check_size(bits * right if operator == "**" else bits + right.bit_length(), _MOST_BITS)
        for items, times in ((left, right), (right, left)):
            if isinstance(items, str | list | tuple) and isinstance(times, int):
                _check_size(len(items) * times)
        return super().call_binop(context, operator, left, right)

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
        if isinstance(value, str | list | tuple):
            _check_size(len(value))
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


def new_sandbox() -> jinja2.Environment:
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    sandbox.filters |= {"tojson": _tojson, "check_deadline": _check_deadline}
    del sandbox.filters["random"], sandbox.globals["lipsum"]  # a resume must see the same text
    sandbox.globals |= {
        "raise_exception": _raise_exception,
        "namespace": _Namespace,
        "dict": _Dict(),
        "strftime_now": lambda pattern: CLOCK.strftime(pattern),
    }
    return sandbox


def with_limits(sandbox: jinja2.Environment, tree: nodes.Template) -> jinja2.Template:
    """Compiles the tree, which it changes. Only `run` can render the result."""
    _end_idle_loops(tree)
    _add_deadline_checks(tree)
    return sandbox.from_string(tree)


def run(compiled: jinja2.Template, variables: dict[str, Any]) -> str:
    return compiled.render({"<deadline>": _Deadline(len(variables["messages"]))} | variables)
