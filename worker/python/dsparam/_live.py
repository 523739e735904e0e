"""A set of objects that torch's process-wide hooks consult, from any thread."""

import weakref
from typing import Generic, TypeVar

T = TypeVar("T")


class Live(Generic[T]):
    """It keeps none of them alive. Unlike a WeakSet, it may be read while another thread changes it."""

    def __init__(self) -> None:
        self._members: weakref.WeakValueDictionary[int, T] = weakref.WeakValueDictionary()

    def add(self, member: T) -> None:
        self._members[id(member)] = member

    def discard(self, member: T) -> None:
        self._members.pop(id(member), None)

    def __contains__(self, member: T) -> bool:
        return id(member) in self._members

    def now(self) -> list[T]:
        return [member for reference in self._members.valuerefs() if (member := reference()) is not None]
