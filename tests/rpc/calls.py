"""Building requests and reading errors with nothing but the generated stubs."""

from google.rpc import error_details_pb2
from grpc_status import rpc_status

from tokenport.v1 import inference_pb2 as pb


def user(*texts, **fields):
    return pb.Message(**{"role": pb.ROLE_USER, **fields}, content=[pb.ContentPart(text=text) for text in texts])


def chat(*texts, **fields):
    return pb.Chat(messages=[user(*texts)], **fields)


def details(error):
    """A failed call's reason, and the field that it names."""
    info, bad = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest()
    for detail in rpc_status.from_call(error).details:
        assert detail.Unpack(info) or detail.Unpack(bad)
    assert info.domain == "tokenport"
    return info.reason, bad.field_violations[0].field if bad.field_violations else None
