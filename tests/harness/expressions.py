"""Seeded draws of score functions, predicates and combinations of masks."""

import operator
import random

import torch

from anyattn import masks

from .drawing import MASKS, Case, Inputs, Score, _Drawing

SIZE = 11  # of a table's last dimension

_OF_INTEGERS = (operator.add, operator.sub, operator.xor, operator.and_, torch.minimum, torch.maximum)
_WITH_A_NUMBER = (
    operator.add,
    operator.mul,
    operator.floordiv,
    operator.mod,
    lambda x, n: n - x,
    lambda x, n: abs(x - n),
)
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
_OF_A_REAL = (
    *(torch.tanh, torch.sigmoid, torch.sin, torch.cos, torch.erf, operator.neg, torch.nn.functional.silu),
    *(lambda x: (1 + x * x).log(), lambda x: (2 + x**2).sqrt(), lambda x: (-x * x).exp(), lambda x: 2.0 ** x.tanh()),
    *(lambda x: x * 0.7, lambda x: x / -3, lambda x: (1.5 + x.sin()) ** 1.5, torch.nn.functional.logsigmoid),
)
_OF_REALS = (operator.add, operator.sub, lambda a, b: a * b.tanh(), lambda a, b: a / (2 + b.cos()))


class _Functions:
    """Each method draws a function of a dict of the arguments and tables."""

    def __init__(self, seed):
        self.draw = random.Random(seed)

    def applied(self, function, *parts):
        return lambda given: function(*(part(given) for part in parts))

    def integer(self, depth):
        draw = self.draw
        if depth == 0:
            name = draw.choice("bhiijj")
            return (lambda given: given["i"] - given["j"]) if draw.random() < 0.3 else operator.itemgetter(name)
        inner, chance = self.integer(depth - 1), draw.random()
        if chance < 0.45:
            function, number = draw.choice(_WITH_A_NUMBER), draw.choice((2, 3, 7, 64, 100, 128, -5, 3_000_000_019))
            return self.applied(lambda x: function(x, number), inner)
        if chance < 0.6:
            return lambda given: given["labels"][inner(given) % (2 * SIZE) - SIZE]
        if chance < 0.7:
            return self.applied(torch.where, self.flag(depth - 1), inner, self.integer(depth - 1))
        if chance < 0.8:
            return self.applied(lambda a, b: a // (abs(b) + 1), inner, self.integer(0))
        return self.applied(draw.choice(_OF_INTEGERS), inner, self.integer(depth - 1))

    def flag(self, depth):
        draw = self.draw
        if depth > 1 and draw.random() < 0.5:
            function = draw.choice((operator.and_, operator.or_, operator.xor, lambda a, b: a & ~b))
            return self.applied(function, self.flag(depth - 1), self.flag(depth - 1))
        return self.applied(draw.choice(_COMPARISONS), self.integer(depth), self.integer(draw.randint(0, depth)))

    def real(self, depth):
        draw, chance = self.draw, self.draw.random()
        if depth == 0 and chance < 0.5:
            return operator.itemgetter("s")
        if depth == 0:
            index = self.integer(1)
            if chance < 0.8:
                return lambda given: given["table"][given["h"], index(given) % SIZE]
            return lambda given: (index(given) % 9).to(given["s"].dtype) / 4
        if chance < 0.4:
            return self.applied(draw.choice(_OF_A_REAL), self.real(depth - 1))
        if chance < 0.55:
            return self.applied(torch.where, self.flag(1), self.real(depth - 1), self.real(depth - 1))
        return self.applied(draw.choice(_OF_REALS), self.real(depth - 1), self.real(depth - 1))


def random_inputs(seed, device="cpu", longest=300, **changes):
    """A call with a random score function, and a random combination of all kinds of mask."""
    functions = _Functions(seed)
    draw, storage = functions.draw, functions.draw.choice(("dense", "packed", "padded", "gaps"))
    q_lens, kv_lens = ([draw.randint(1, longest) for _ in range(2)] for _ in range(2))
    lengths = [tuple(x[:1] * 2 if storage == "dense" else x) for x in (q_lens, kv_lens)]
    options = {"causal": draw.random() < 0.3, "deterministic": draw.random() < 0.4, "lse_grad": draw.random() < 0.3}
    options.update(block_size=draw.choice(((5, 8), (64, 64), (128, 128))), kv_heads=draw.randint(1, 2), seed=seed)
    options.update(bias=draw.choice((None, None, None, "1hqk")), alibi=draw.choice((None, None, None, "bh")))
    drawing = _Drawing(Case("", *lengths, storage, **options).at(**changes), torch.device(device))
    inputs, labels = drawing.inputs(), (drawing.normal(SIZE) * 3).to(device, draw.choice((torch.int32, torch.int64)))

    def mask(depth):
        if depth > 0:
            return draw.choice((operator.and_, operator.or_, lambda a, b: a & ~b))(mask(depth - 1), mask(depth - 1))
        if draw.random() < 0.6:
            return drawing.mask(draw.choice(MASKS[:7]))
        flag = functions.flag(2)
        return masks.predicate(lambda b, h, i, j: flag({"b": b, "h": h, "i": i, "j": j, "labels": labels}))

    first, second = functions.real(2), functions.real(2)

    def score(table, s, b, h, i, j):
        given = {"s": s, "b": b, "h": h, "i": i, "j": j, "table": table, "labels": labels}
        return s * (1 + first(given).tanh() / 2) + second(given) + table[h, (i - j) % SIZE]

    table = drawing.normal(inputs.q.shape[-2], SIZE).to(device, torch.promote_types(inputs.q.dtype, torch.float32))
    drawn = {"mask": mask(draw.randint(0, 2)), "score": Score(score, [table.requires_grad_(draw.random() < 0.7)])}
    return Inputs(*inputs[:3], {**inputs.options, **drawn}, *inputs[4:])
