"""The request log on a disk that fills."""

import json
import subprocess
import sys

import pytest

# A process of its own, since the limit on a file's size holds for all of one.
SCRIPT = """
import resource, sys
from tokenport.v1 import inference_pb2 as pb
from tokenport_server.rpc.request_log import RequestLog

resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
log = RequestLog(sys.argv[1], with_content=True)
for number, prompt in enumerate(["short", *["private " * 500] * 20, "short"]):
    log.finish(log.record("Generate", pb.GenerateRequest(prompt=prompt), str(number), None), "OK")
log.close()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It has no limit on a file's size.")
def test_a_full_disk_is_said_once_without_the_record_and_leaves_whole_lines(tmp_path):
    done = subprocess.run([sys.executable, "-B", "-c", SCRIPT, tmp_path / "log"], capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (0, 1), done.stderr
    assert ("losing lines" in done.stderr, "private" in done.stderr) == (True, False)
    assert [json.loads(line)["request_id"] for line in (tmp_path / "log").read_text().splitlines()] == ["0", "21"]
