"""The parts of an offering's name, such as `h100/tp4`. A pod can outlive its offering."""

from tokenyard_core.latency.shape import Shape


def pool_in(offering: str) -> str:
    return offering.partition("/")[0]


def shape_in(offering: str) -> Shape | None:
    return Shape.from_name(offering.partition("/")[2])
