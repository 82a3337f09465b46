"""A taxonomy over the classes, for a head that has one sigmoid for each of its concepts."""

import graphlib
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np

from cvfinetune.errors import UserError, first_few


class Hierarchy:
    """Built from (child, parent) pairs. `label_transform` turns a dataset's label into a concept.

    A concept's column is its place in networkx's topological order, on which trained heads depend.
    """

    def __init__(
        self, tuples: Iterable[tuple[int, int]], label_transform: Callable[[Any], Any] | None = None
    ) -> None:
        self._edges = list(dict.fromkeys((parent, child) for child, parent in tuples))
        self._label_transform = label_transform
        sorter = graphlib.TopologicalSorter[int]()
        for parent, child in self._edges:
            sorter.add(child, parent)
        try:
            self.topo_sorted_orig_labels = concepts = list(sorter.static_order())
        except graphlib.CycleError as error:
            raise UserError(f"The hierarchy has a cycle: {first_few(error.args[1])}.") from None
        self.orig_lab_to_dimension = column = {label: i for i, label in enumerate(concepts)}

        self._parents: list[list[int]] = [[] for _ in concepts]
        self._children: list[list[int]] = [[] for _ in concepts]
        for parent, child in self._edges:
            self._parents[column[child]].append(column[parent])
            self._children[column[parent]].append(column[child])
        self._lineages: list[set[int]] = []  # a concept and all above it
        for i, parents in enumerate(self._parents):
            self._lineages.append({i}.union(*(self._lineages[parent] for parent in parents)))

    @property
    def n_concepts(self) -> int:
        return len(self.orig_lab_to_dimension)

    @cached_property
    def graph(self) -> Any:
        """A `networkx.DiGraph` with edges from parent to child. Only this needs networkx."""
        import networkx

        return networkx.DiGraph(self._edges)

    def label_transform(self, label: Any) -> Any:
        return self._label_transform(label) if self._label_transform else label

    def embed_labels(self, labels: Any, *, xp: Any = np, dtype: Any = np.int32) -> Any:
        """For each label a row, with 1 at its concept and at all above it."""
        rows = np.zeros((len(labels), self.n_concepts), dtype)
        for row, label in zip(rows, labels, strict=True):
            row[list(self._lineage(label))] = 1
        return xp.asarray(rows)

    def loss_mask(self, labels: Any, *, xp: Any = np) -> Any:
        """The concepts that a label tells of: those it embeds as 1, and their children."""
        rows = self.embed_labels(labels, dtype=bool)
        for row, label in zip(rows, labels, strict=True):
            row[[child for i in self._lineage(label) for child in self._children[i]]] = True
        return xp.asarray(rows)

    def deembed_dist(self, embedded_labels: Any) -> list[list[tuple[int, float]]]:
        """From each concept's probability given a parent, to that of it and none of its children.

        For each row, (concept, probability) with the likeliest first.
        """
        present = np.array(embedded_labels, np.float64)
        for i, parents in enumerate(self._parents):
            if parents:
                present[:, i] *= 1 - (1 - present[:, parents]).prod(axis=1)
        childless = np.stack([(1 - present[:, kids]).prod(axis=1) for kids in self._children], 1)
        concepts = self.topo_sorted_orig_labels
        return [
            [(concepts[i], row[i]) for i in np.argsort(-row, kind="stable")]
            for row in present * childless
        ]

    def _lineage(self, label: Any) -> set[int]:
        concept = self.label_transform(label)
        if concept not in self.orig_lab_to_dimension:
            raise UserError(f"The label {concept} is not in the hierarchy. Add a line for it.")
        return self._lineages[self.orig_lab_to_dimension[concept]]
