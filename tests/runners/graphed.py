"""A GPU's form of the decoder, on torch's kernels. Its graphs run their step again."""

from tests.runners.test_graphs import capturable_kernels
from tokenport_server.decoder.device import DeviceDecoder
from tokenport_server.runners.graphs import GraphedDecoder


def graphed_form(description, reader, *_, kind=GraphedDecoder):
    """It can take the place of `make_form`."""
    return kind(DeviceDecoder(description, reader, capturable_kernels()), lambda: lambda step: step)
