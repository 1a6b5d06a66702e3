"""Generates the source that declares and forwards a wrapper's arguments, key and cost."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from ._callables import get_function_name, get_signature, is_async
from ._errors import ConfigError
from ._native import check_cost

ArgumentReader: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Forwarding(NamedTuple):
    """Fragments of a wrapper's source, and the globals that it reads as `_pl_<name>`."""

    parameters: str
    arguments: str
    claim: str
    names: dict[str, Any]


def build_forwarding(
    function: Callable[..., object], key: object, cost: object, has_fallback: bool
) -> Forwarding:
    """Use the signature of `function` where that is unobservable, else `*args, **kwargs`."""
    sources = {} if key is None else {"key": key}
    if isinstance(cost, str) or callable(cost):
        sources["cost"] = cost
    else:
        check_cost(cost)
    readers = {
        option: _build_reader(function, option, source) for option, source in sources.items()
    }
    # `key`, `cost` and `on_limit` functions must receive the arguments as the caller passed them.
    if has_fallback or not _has_own_signature(function) or any(map(callable, sources.values())):
        parameters = arguments = "*args, **kwargs"
        expressions = {option: f"_pl_{option}(args, kwargs)" for option in readers}
        names: dict[str, Any] = readers
    else:
        parameters, arguments, names = _render_signature(get_signature(function))
        expressions = {option: str(parameter) for option, parameter in sources.items()}
    claim = expressions.get("key", "")
    if cost != 1:
        claim = f"{claim or repr('')}, {expressions.get('cost', '_pl_cost')}"
    return Forwarding(parameters, arguments, claim, {"cost": cost, **names})


def _has_own_signature(function: object) -> bool:
    """Whether `inspect.signature(function)` describes the function's own code object."""
    overrides = {"__wrapped__", "__signature__"}
    return inspect.isfunction(function) and overrides.isdisjoint(vars(function))


class _SourceText(str):
    """A default value that `inspect.Signature` renders as source text, without quotes."""

    __repr__ = str.__str__


def _render_signature(signature: inspect.Signature) -> tuple[str, str, dict[str, Any]]:
    declared, passed, defaults = [], [], {}
    for name, parameter in signature.parameters.items():
        unannotated = inspect.Parameter(name, parameter.kind)
        passed.append(
            f"{name}={name}" if unannotated.kind is unannotated.KEYWORD_ONLY else str(unannotated)
        )
        if parameter.default is not parameter.empty:
            defaults[f"default_{name}"] = parameter.default
            unannotated = unannotated.replace(default=_SourceText(f"_pl_default_{name}"))
        declared.append(unannotated)
    return str(inspect.Signature(declared))[1:-1], ", ".join(passed), defaults


def _build_reader(function: Callable[..., object], option: str, source: object) -> ArgumentReader:
    if isinstance(source, str):
        return _build_parameter_reader(function, option, source)
    if not callable(source) or is_async(source):
        raise TypeError(f"{option} must be a parameter name or a sync function, got {source!r}")
    return lambda args, kwargs: source(*args, **kwargs)


def _build_parameter_reader(
    function: Callable[..., object], option: str, name: str
) -> ArgumentReader:
    signature = get_signature(function)
    parameters = {
        parameter.name: (position, parameter)
        for position, parameter in enumerate(signature.parameters.values())
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    if name not in parameters:
        raise ConfigError(
            f"{option}={name!r} is not a parameter of {get_function_name(function)}{signature}; "
            f"pass a parameter name or a function of the arguments"
        )
    position, parameter = parameters[name]
    is_positional = parameter.kind is not parameter.KEYWORD_ONLY
    is_keyword = parameter.kind is not parameter.POSITIONAL_ONLY

    def read_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_positional and position < len(args):
            return args[position]
        if is_keyword and name in kwargs:
            return kwargs[name]
        if parameter.default is parameter.empty:
            raise TypeError(f"missing required argument: {name!r}")
        return parameter.default

    return read_argument
