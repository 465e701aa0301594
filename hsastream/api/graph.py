"""A sequence of launches, copies, fills and external calls, replayed for one call and future."""

from collections.abc import Iterable
from typing import Any, final

from hsastream.api.external import External
from hsastream.api.kernel import Bound
from hsastream.args.refusals import describe
from hsastream.engine.engine import Engine
from hsastream.engine.reuse import place
from hsastream.errors import ArgumentError
from hsastream.graphs.joining import dependencies
from hsastream.graphs.plans import FilledTemplate, GraphTemplate
from hsastream.graphs.templates import Template
from hsastream.native._launch import any_tentative, unwrap, wrap
from hsastream.public import Public


@final
class Graph(Public[Template]):
    """Bound launches and external calls that `Stream.launch` takes at once: see `Device.graph`.

    A replay means the same as those launches made one by one. A graph keeps their buffers alive,
    and ``len(graph)`` counts them.
    """

    __slots__ = ()

    @property
    def launches(self) -> tuple[Bound | External, ...]:
        """Its launches, in order, as they were given."""
        return self._inner.contents

    @property
    def placeholders(self) -> tuple[str, ...]:
        """The names that `bind` has yet to be given."""
        return self._inner.names

    @property
    def dependencies(self) -> list[tuple[int, ...]]:
        """For each launch, the indices of the earlier ones that it must follow."""
        return dependencies([unwrap(launch) for launch in self.launches])

    def bind(self, /, **values: Any) -> "Graph":
        """The same graph with a value for each placeholder, for `Stream.launch` to take.

        Each value is checked as an argument of every launch that uses it. This graph stays as it
        is, so replays with different values may be in flight together.

        Raises:
          ArgumentError: if a name is missing or unknown, or a value does not fit.

        Example::

            await stream.launch(graph.bind(position=7, out=logits))
        """
        graph: GraphTemplate = self._owner
        if values.keys() != set(graph.names) or (graph.names and self._inner is not graph):
            wanted = ", ".join(self.placeholders) or "no values"
            raise ArgumentError(f"{self!r} takes {wanted}, but got {', '.join(values) or 'none'}")
        graph.engine.check_open(allow_lost=True)
        if any_tentative(given := tuple(values.values())):
            place(given, lambda a: graph.bind(dict(zip(values, a, strict=True))).accesses, None)
        return wrap(Graph, FilledTemplate(graph, values), graph)

    def __len__(self) -> int:
        return len(self.launches)

    def __repr__(self) -> str:
        return self._inner.description


def make_graph(engine: Engine, launches: Iterable[Bound | External]) -> Graph:
    if not isinstance(launches, Iterable):
        raise ArgumentError(f"graph takes a list of bound launches, not {describe(launches)}")
    launches = tuple(launches)
    for launch in launches:
        if not isinstance(launch, Bound | External):
            raise ArgumentError(
                "graph takes what kernel.bind, bind_copy, bind_fill and external return, "
                f"not {describe(launch)}"
            )
        if unwrap(launch).op.engine is not engine:
            raise ArgumentError(f"{launch!r} was loaded on another device than {engine!r}")
    graph = GraphTemplate(engine, launches)
    return wrap(Graph, graph if graph.names else FilledTemplate(graph, {}), graph)
