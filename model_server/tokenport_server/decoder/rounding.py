"""--quantize, for a decoder's weights that no transformers model holds."""

from dataclasses import replace

from torch import Tensor

from tokenport_server.decoder.weights import LINEARS, DecoderWeights, LayerWeights
from tokenport_server.weights.quantized.quantization import Quantization
from tokenport_server.weights.quantized.table import round_head


def round_weights(weights: DecoderWeights, quantization: Quantization | None) -> DecoderWeights:
    """Each layer is rounded as it is read. Outputs are rounded apart, so joining them first changes no code."""
    if not (quantization and quantization.round):
        return weights
    rounding = quantization.round

    def rounded(layer: LayerWeights) -> LayerWeights:
        for name in LINEARS:
            linear = getattr(layer, name)
            if codes := rounding(linear.weight):
                layer = replace(layer, **{name: replace(linear, weight=codes)})
        return layer

    assert isinstance(weights.head, Tensor)
    head = round_head(weights.head, quantization) or weights.head
    return replace(weights, layers=map(rounded, weights.layers), head=head)
