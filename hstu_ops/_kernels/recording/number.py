"""Stands in for a size, an address or a divisor."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .recorder import Recorder

_NEUTRAL = {"+": 0, "*": 1}


def _arithmetic(symbol: str, apply: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def method(left: Any, right: Any) -> Any:
        for number, other in (left, right), (right, left):
            if type(other) is int and other == _NEUTRAL.get(symbol):
                return number
        return _compute(f"{{}} {symbol} {{}}", apply, left, right)

    return method, lambda right, left: method(left, right)


def _comparison(symbol: str, apply: Callable[[Any, Any], Any]) -> Any:
    def method(left: "Number", right: Any) -> bool:
        outcome = bool(apply(left.value, value_of(right)))
        if left is not right:
            test = f"{left.name} {symbol} {left.recorder.source(right)}"
            left.recorder.script.guard(f"not {test}" if outcome else test, _are_early(left, right))
        return outcome

    return method


def value_of(x: Any) -> Any:
    return x.value if type(x) is Number else x


def _are_early(*operands: Any) -> bool:
    return all(x.is_early for x in operands if type(x) is Number)


def _compute(template: str, apply: Callable[..., Any], *operands: Any) -> Any:
    recorder = next(x.recorder for x in operands if type(x) is Number)
    expression = template.format(*map(recorder.source, operands))
    return recorder.number(expression, apply(*map(value_of, operands)), _are_early(*operands))


class Number:
    """Arithmetic is written down. A comparison gives a bool, and a guard that a replay's numbers compare alike.

    It is no int and has no hash, so whatever would read its value unseen raises.
    """

    __slots__ = "is_early", "name", "recorder", "value"

    def __init__(self, recorder: "Recorder", name: str, value: Any, is_early: bool) -> None:
        self.recorder, self.name, self.value, self.is_early = recorder, name, value, is_early

    __add__, __radd__ = _arithmetic("+", operator.add)
    __sub__, __rsub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__ = _arithmetic("*", operator.mul)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __neg__(self) -> Any:
        return _compute("-{}", operator.neg, self)

    def bit_length(self) -> Any:
        return _compute("{}.bit_length()", int.bit_length, self)

    def __bool__(self) -> bool:
        return self != 0

    def pinned(self) -> Any:
        """Its value, which a replay's must then equal."""
        self.recorder.script.guard(f"{self.name} != {self.recorder.source(self.value)}", self.is_early)
        return self.value
