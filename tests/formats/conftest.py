import grpc
import openai
import pytest

from tokenport.v1.inference_pb2_grpc import InferenceServiceStub


@pytest.fixture(scope="module")
def stub(served):
    with grpc.insecure_channel(served.grpc_address) as channel:
        yield InferenceServiceStub(channel)


@pytest.fixture(scope="module")
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0) as client:
        yield client
