"""Parts that add an output to the call, or a term to its loss."""

from tests.differential.parts.registry import WIDTH, linear, part, weight


def output(name, value, **members):
    def apply(m, x, y, s):
        s.sides.append(value(m, x, y))
        return x

    part("outputs", name, apply, **members)


def penalty(name, value, **members):
    def apply(m, x, y, s):
        s.penalties.append(value(m, x, y))
        return x

    part("outputs", name, apply, **members)


part("outputs", "an input returned", lambda m, x, y, s: s.sides.append(s.features) or x)
output("returned", lambda m, x, y: y)
output("returned flat", lambda m, x, y: y.flatten(0, 1))
output("returned length first", lambda m, x, y: y.transpose(0, 1))
output("returned detached", lambda m, x, y: y.detach().square().mean())
output("a head of its own", lambda m, x, y: m.a(y), a=linear(outputs=3))
output("a weight", lambda m, x, y: m.a * 2, a=weight(WIDTH))
output("a mean of rows", lambda m, x, y: y.mean(0))
penalty("a penalty", lambda m, x, y: y.square().mean())
penalty("a product of means", lambda m, x, y: (x.sigmoid().mean((0, 1)) * y.sigmoid().mean((0, 1))).sum())
penalty("a weight's penalty", lambda m, x, y: m.a.square().sum(), a=weight(WIDTH, WIDTH))
