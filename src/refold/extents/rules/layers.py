"""The rules of products, reductions, normalisations and losses."""

import math
from collections.abc import Sequence

from refold.extents.axes import equate, equate_products, fix
from refold.extents.rules.table import Padder, Rule, equate_around, guarded, masked, rule_for
from refold.extents.rules.views import Pointwise
from refold.extents.sites import Notes, Site
from refold.extents.values import Padded
from refold.ir.composites import EuclideanNorm, LogSoftmax, Normalize, Softmax, WithGradient
from refold.ir.contractions import MatMul
from refold.ir.dtypes import widened
from refold.ir.elementwise import cast
from refold.ir.graph import Graph, Value
from refold.ir.grouped import GroupedMatMul
from refold.ir.losses import CrossEntropy, Hinge, LabelLoss, Loss, Regression, WeightedCrossEntropy
from refold.ir.reductions import Reduce


@rule_for(MatMul)
class Multiplying(Rule):
    def relate(self, op: MatMul, site: Site, notes: Notes) -> None:
        (a, b), (y,) = site.inputs, site.outputs
        equate(a, [*y[:-1], b[-2]])
        equate([*b[:-2], b[-1]], [*y[:-2], y[-1]])

    def pad(self, op: MatMul, site: Site, padder: Padder, a: Padded, b: Padded) -> Value:
        """The gradient of each factor is a sum over the other's rows or columns."""
        (axes,), vary = site.outputs, padder.bounds.vary
        sums_rows, sums_columns = b.learns and vary(axes[-2]), a.learns and vary(axes[-1])
        y = op(
            masked(padder, a) if sums_rows or vary(a.axes[-1]) else a.value,
            masked(padder, b) if sums_columns or vary(a.axes[-1]) else b.value,
        )
        return padder.masked(y, axes) if sums_rows or sums_columns else y


@rule_for(GroupedMatMul)
class Grouping(Rule):
    """The groups end at the extent, so no kernel reads or writes the rows past it."""

    def relate(self, op: GroupedMatMul, site: Site, notes: Notes) -> None:
        (a, b, starts, stops), (y,) = site.inputs, site.outputs
        equate(a[:1], y[:1])
        fix([a[1], y[1], *b, *starts, *stops])

    def pad(self, op: GroupedMatMul, site: Site, padder: Padder, a: Padded, *rest: Padded) -> Value:
        rows = padder.compacted(masked(padder, a), 0, a.axes[0])
        y = padder.spread(op(rows, *[x.value for x in rest]), 0, site.outputs[0])
        return padder.masked(y, site.outputs[0])


@rule_for(Reduce, EuclideanNorm)
class Reducing(Rule):
    def relate(self, op: Reduce | EuclideanNorm, site: Site, notes: Notes) -> None:
        equate(site.inputs[0], site.inputs[-1])
        equate_around(op.axes, site.inputs[0], site.outputs[0])

    def pad(self, op: Reduce | EuclideanNorm, site: Site, padder: Padder, *xs: Padded) -> Value:
        if not padder.bounds.vary(*[xs[0].axes[at] for at in op.axes]):
            return op(*[x.value for x in xs])
        neutral = op.identity(xs[0].value.dtype) if isinstance(op, Reduce) else 0
        return op(*[masked(padder, x, neutral) for x in xs])


@rule_for(Softmax, LogSoftmax)
class Exponentiating(Pointwise):
    def pad(self, op: Softmax | LogSoftmax, site: Site, padder: Padder, x: Padded) -> Value:
        if not padder.bounds.vary(x.axes[op.axis]):
            return op(x.value)
        return guarded(padder, op(masked(padder, x, -math.inf)), x.axes, x)


@rule_for(Normalize)
class Normalizing(Rule):
    def relate(self, op: Normalize, site: Site, notes: Notes) -> None:
        (x, *affine), (y, *statistics) = site.inputs, site.outputs
        equate(x, y)
        equate_around(op.axes, x, *statistics)
        for axes in affine:
            equate_around([at for at, axis in enumerate(axes) if axis.size == 1], x, axes)
        if not op.epsilon > 0:  # a row of zeros would have no finite deviation
            fix(x)

    def pad(
        self, op: Normalize, site: Site, padder: Padder, x: Padded, gamma: Padded, beta: Padded
    ) -> Sequence[Value]:
        over, within = [x.axes[at] for at in op.axes], []
        if padder.bounds.vary(*over):
            within = [padder.valid(x.axes), cast(padder.extent(*over), widened(x.value.dtype))]
        elif not (gamma.learns or beta.learns):
            return op.apply(x.value, gamma.value, beta.value)
        given = [masked(padder, operand) for operand in (x, gamma, beta)]
        y, *statistics = op.apply(*given, *within)
        return guarded(padder, y, x.axes, x, gamma, beta), *statistics


@rule_for(WithGradient)
class Differentiated(Rule):
    def form(self, op: WithGradient) -> object:
        return WithGradient, op.count

    def body(self, op: WithGradient) -> Graph:
        return op.backward

    def relate(self, op: WithGradient, site: Site, notes: Notes) -> None:
        assert site.body is not None
        seeds, saved = site.body.parameters[: op.count], site.body.parameters[op.count :]
        pairs = zip(site.inputs, (*seeds, *site.body.results, *saved), strict=True)
        for first, second in (*pairs, *zip(seeds, site.outputs, strict=True)):
            equate(first, second)

    def pad(self, op: WithGradient, site: Site, padder: Padder, *xs: Padded) -> Sequence[Value]:
        assert site.body is not None
        backward, variables = padder.body(site.body, [False] * len(site.body.parameters))
        return WithGradient(op.count, backward).apply(*[x.value for x in xs], *variables)


# Losses


@rule_for(LabelLoss)
class Labelled(Rule):
    def relate(self, op: LabelLoss, site: Site, notes: Notes) -> None:
        scores, labels = site.inputs
        equate_around(len(scores) - 1, scores, labels, *site.outputs)
        notes.compact.append(scores[-1])  # the classes vary if they are the rows of the batch
        if op.smoothing:
            fix(scores[-1:])

    def pad(
        self, op: LabelLoss, site: Site, padder: Padder, x: Padded, labels: Padded
    ) -> Sequence[Value]:
        has_padding = padder.bounds.vary(x.axes[-1])
        return op.apply(masked(padder, x, -math.inf) if has_padding else x.value, labels.value)


@rule_for(Loss)
class Summed(Pointwise):
    def relate(self, op: Loss, site: Site, notes: Notes) -> None:  # type: ignore[override]
        super().relate(op, site, notes)
        if op.normalization == "batch":
            fix(site.inputs[0][:1])

    def pad(self, op: Loss, site: Site, padder: Padder, x: Padded) -> Value:
        return op(masked(padder, x, -math.inf if op.normalization == "valid" else 0))


@rule_for(Regression)
class Regressed(Pointwise):
    """A loss head starts a gradient at every element. A mask on its input ends that of padding."""

    def pad(self, op: Regression, site: Site, padder: Padder, x: Padded, labels: Padded) -> Value:
        return op(masked(padder, x), labels.value)


@rule_for(CrossEntropy, WeightedCrossEntropy, Hinge)
class Classified(Rule):
    def relate(self, op: CrossEntropy | Hinge, site: Site, notes: Notes) -> None:
        scores, labels = site.inputs
        equate(scores, site.outputs[0])
        fix(scores[1:2])
        rows = scores if isinstance(op, CrossEntropy) and op.soft else [scores[0], *scores[2:]]
        if math.prod(x.size for x in rows) == math.prod(x.size for x in labels):
            equate_products(rows, labels)
        else:  # which only the gradient refuses
            fix([*scores, *labels])

    def pad(
        self, op: CrossEntropy | Hinge, site: Site, padder: Padder, x: Padded, labels: Padded
    ) -> Value:
        uncounted = op.uncounted if isinstance(op, CrossEntropy) else None
        given = labels.value if uncounted is None else masked(padder, labels, uncounted)
        return op(masked(padder, x), given)
