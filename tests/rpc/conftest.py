import grpc
import pytest

from tokenport.v1.inference_pb2_grpc import InferenceServiceStub


@pytest.fixture(scope="module")
def channel(served):
    with grpc.insecure_channel(served.grpc_address) as channel:
        yield channel


@pytest.fixture(scope="module")
def stub(channel):
    return InferenceServiceStub(channel)
