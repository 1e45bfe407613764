"""Chat templates, rendered as transformers renders them, in jinja2's sandbox and on a budget.

The sandbox keeps a template away from Python's internals, but lets it loop and allocate without end. So every loop,
call, filter, test and operator, and everything that a template builds or writes, is counted against a Budget.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from functools import cache, wraps
from types import GeneratorType
from typing import Any, NoReturn, cast

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from enginecheck.text.budget import STEP, Budget
from enginecheck.text.errors import TextError

LONGEST_TEMPLATE = 1 << 18
MOST_NODES = 40_000
_MOST_NAMES_BY_BLOCKS = 2_000_000  # five times that of the largest published template

_budget: ContextVar[Budget] = ContextVar("budget")


class ChatTemplate:
    """A compiled template. `names` holds the special tokens that it may use, such as `bos_token`."""

    def __init__(self, source: str, names: Mapping[str, str]) -> None:
        if len(source) > LONGEST_TEMPLATE:
            raise TextError(f"the chat template has {len(source):,} characters, and the limit is {LONGEST_TEMPLATE:,}")
        try:
            tree = _sandbox().parse(source)
            parts = list(tree.find_all(nodes.Node))
            _require_compilable(parts)
            self.literals = {each.data for each in parts if isinstance(each, nodes.TemplateData)}
            self.literals |= {each.value for each in parts if isinstance(each, nodes.Const) and type(each.value) is str}
            tree = _Metering().visit(tree)
            self._template = _sandbox().from_string(tree.set_environment(_sandbox()))
        except TemplateSyntaxError as error:
            raise TextError(f"the chat template does not parse: line {error.lineno}: {error.message!s:.200}") from error
        except Exception as error:  # Python's compiler has limits of its own, on nesting for one
            raise TextError(f"the chat template does not compile: {error!s:.200}") from error
        self._names = {**names, "tools": None, "documents": None}

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The conversation as the text that the model reads. `variables` are further names, such as `tools`."""
        before = _budget.set(Budget([*messages, variables] if variables else messages))
        try:
            names = {**self._names, **(variables or {})}
            text = self._template.render(names, messages=messages, add_generation_prompt=add_generation_prompt)
            return _budget.get().made(text)
        except Exception as error:  # a template is a program, and can raise whatever Python's operators do
            raise TextError(f"the chat template does not render: {error!s:.300}") from error
        finally:
            _budget.reset(before)


def _require_compilable(parts: Sequence[nodes.Node]) -> None:
    """Compiling runs outside the budget, and jinja2 copies its table of names for each block."""
    if len(parts) > MOST_NODES:
        raise TextError(f"it has {len(parts):,} syntax nodes, and the limit is {MOST_NODES:,}")
    names = len({each.name for each in parts if isinstance(each, nodes.Name)})
    blocks = sum(isinstance(each, nodes.If | nodes.For | nodes.Macro) for each in parts)
    if names * blocks > _MOST_NAMES_BY_BLOCKS:
        raise TextError(f"its {names:,} names times {blocks:,} blocks are over the limit of {_MOST_NAMES_BY_BLOCKS:,}")


def _made(value: Any) -> Any:
    return _budget.get().made(value)


def _timed(value: Any) -> Any:
    """Read the clock, and count the items that a search of the value would visit."""
    _budget.get().spend(len(value) if isinstance(value, list | tuple | range) else 0)
    return value


def _turns(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _budget.get().spend(STEP + (len(item) if isinstance(item, str) else 0))
        yield item


def _checked_arguments(operation: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
    """Check an operation whose subject is its first argument. Gives the arguments, with lazy ones spelled out."""
    budget = _budget.get()
    if operation in ("join", "|join", "sum", "fromkeys", "sort", "groupby"):
        arguments = [budget.made(list(each)) if isinstance(each, Iterator) else each for each in arguments]
    if operation == "in":
        for each in (*arguments[1:], *options.values()):
            _timed(each)
    if arguments:
        named = [options[name] for name in sorted(options, reverse=True)]  # `old` before `new`, as if by position
        budget.require_affordable(operation, arguments[0], [*arguments[1:], *named])
    return list(arguments)


def _metered(name: str, function: Callable[..., Any], work: int = STEP) -> Callable[..., Any]:
    hidden = int(hasattr(function, "jinja_pass_arg"))  # jinja2 passes some filters its context first

    @wraps(function)
    def metered(*arguments: Any, **options: Any) -> Any:
        _budget.get().spend(work)
        result = function(*arguments[:hidden], *_checked_arguments(name, arguments[hidden:], options), **options)
        return _turns(result) if isinstance(result, GeneratorType) else _made(result)

    return metered


class _Metering(NodeTransformer):
    """Puts counting filters where the sandbox has no hook."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("(turns)", node.iter)
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_through("(made)", child) for child in node.nodes]
        elif isinstance(node, nodes.Compare):  # each link of a chain can walk two large values
            for operand in node.ops:
                operand.expr = cast(nodes.Expr, _through("(timed)", operand.expr))
        builds = isinstance(node, nodes.List | nodes.Dict | nodes.Concat)
        builds |= isinstance(node, nodes.Tuple) and node.ctx == "load"
        builds |= isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        return _through("(made)", node) if builds else node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """A namespace that does not spell out what it holds, which no budget has measured as a whole."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "-", "*", "/", "//", "**", "%"))

    def getitem(self, subject: Any, argument: Any) -> Any:
        """Filters such as `sort` come here for each item's attribute, which in a namespace was never measured."""
        value = super().getitem(subject, argument)
        return _timed(value) if isinstance(subject, dict | list | tuple | str) else _made(value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _budget.get().require_affordable(operator, left, [right])
        return _made(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        _budget.get().spend(STEP)
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        given = {name: value for name, value in options.items() if name not in ("_loop_vars", "_block_vars")}
        subject = getattr(method, "__self__", None)
        _, *checked = _checked_arguments(str(getattr(method, "__name__", "")), [subject, *arguments], given)
        return _made(super().call(context, function, *checked, **options))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def strftime_now(format: str) -> str:
    """The time, as transformers offers it to templates."""
    return datetime.now().strftime(format)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike jinja2's own, this keeps the order of keys and escapes nothing for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@cache
def _sandbox() -> _Sandbox:
    # The optimizer would run parts of a template while it compiles, outside any budget.
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_Generation, loopcontrols])
    filters: dict[str, Any] = {**sandbox.filters, "tojson": _tojson}
    operations = {"join": "|join", "odd": "%", "even": "%", "divisibleby": "%"}  # these tests format a str
    sandbox.filters = {name: _metered(operations.get(name, name), each) for name, each in filters.items()}
    sandbox.filters |= {"(made)": _made, "(timed)": _timed, "(turns)": _turns}
    tests: dict[str, Any] = sandbox.tests
    sandbox.tests = {name: _metered(operations.get(name, name), each, 0) for name, each in tests.items()}
    del sandbox.globals["lipsum"]
    sandbox.globals["namespace"] = _Namespace
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = strftime_now
    return sandbox
