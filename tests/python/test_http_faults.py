"""Servers that refuse, fail, lie or hang."""

import os
import signal
import subprocess
import sys
import time

import pytest
from files import assert_same
from servers import SPECS, MiB, engine, when, xml_error

import headrace
from benchmarks.servers.process import free_port

PASSING = {
    "http_429": lambda request: request.answer(429, Retry_After="0"),
    "http_500": lambda request: request.answer(500),
    "http_502": lambda request: request.answer(502, b"<html>" * 100_000),
    "http_503": lambda request: request.answer(503, xml_error("SlowDown")),
    "short_body": lambda request: request.serve(most=20_001),
    "connection_lost": lambda request: request.reset(),
    "stalled": lambda request: request.stall(),
}


@pytest.mark.parametrize("cause", PASSING)
def test_a_transient_fault_is_retried_and_counted(web, model, device, cause):
    before = headrace.stats().retries.get(cause, 0)
    web.script = when(lambda request: request.number in (0, 2, 3, 5), PASSING[cause])
    loaded = headrace.load(model.url, device, engine=engine(retry_seconds=6))
    assert_same(loaded, model.tensors)
    assert headrace.stats().retries[cause] > before


def test_a_connection_that_breaks_after_the_last_byte_is_not_asked_for_more(web, model):
    def promise_a_trailer(request):
        if request.number == 0:
            return request.serve(ETag='"one"')
        begin, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        body = model.path.read_bytes()[begin : last + 1]
        request.answer(
            206,
            b"%x\r\n%b\r\n" % (len(body), body),
            Content_Length="",
            Transfer_Encoding="chunked",
            Content_Range=f"bytes {begin}-{begin + len(body) - 1}/{model.size}",
            ETag='"one"',
        )
        request.close_connection = True
        return None

    web.script = when(bool, promise_a_trailer)
    assert_same(headrace.load(model.url, "cpu", engine=engine()), model.tensors)


def test_a_redirect_that_names_a_region_is_followed(model, start_server):
    front = start_server()
    moved = {"Location": model.url, "x_amz_bucket_region": "eu-west-1"}
    front.script = when(bool, lambda request: request.answer(307, **moved))
    assert_same(headrace.load(f"{front.url}/m.safetensors", "cpu"), model.tensors)


def test_a_cut_body_is_continued_and_not_fetched_again(web, model):
    web.script = when(bool, lambda request: request.serve(most=MiB))
    assert_same(headrace.load(model.url, "cpu"), model.tensors)
    assert sum(web.counts) == model.size


@pytest.mark.parametrize(
    ("cause", "said"),
    [("http_503", "503 .SlowDown"), ("stalled", "no byte came"), ("connection_lost", "")],
)
def test_a_lasting_fault_ends_at_the_deadline_and_spares_the_engine(web, model, cause, said):
    hurried = engine(retry_seconds=1)
    web.script = when(lambda request: request.number > 0, PASSING[cause])
    with pytest.raises(headrace.StorageError, match=rf"{model.url}.*{said}.*tries.*retry_seconds"):
        headrace.load(model.url, "cpu", engine=hurried)
    assert len(web.seen) < 100
    web.script = lambda request: False
    assert_same(headrace.load(model.url, "cpu", engine=engine()), model.tensors)
    assert headrace.open(model.url, engine=hurried).size == model.size


def test_a_server_is_left_alone_for_as_long_as_it_asks(web, model):
    times = []
    web.script = when(
        lambda request: times.append(time.monotonic()) or request.number == 0,
        lambda request: request.answer(429, Retry_After="1"),
    )
    headrace.open(model.url)
    assert times[1] - times[0] >= 1


def test_a_rate_limit_is_waited_out_beyond_the_deadline(web, model):
    times = []
    web.script = when(
        lambda request: times.append(time.monotonic()) or times[-1] - times[0] < 2,
        lambda request: request.answer(429, RateLimit='"pages";r=9;t=200, "resolvers"; r=0; t=2'),
    )
    assert headrace.open(model.url, engine=engine(retry_seconds=1)).size == model.size
    assert len(web.seen) == 2


@pytest.mark.parametrize(
    ("limit", "said"),
    [('"api";r=0;t=86400', "resets in 86400 s"), ('"api";r=7;t=200', "tries.*retry_seconds")],
)
def test_a_rate_limit_that_is_too_long_or_not_reached_is_not_waited_out(web, model, limit, said):
    web.script = when(bool, lambda request: request.answer(429, RateLimit=limit))
    with pytest.raises(headrace.StorageError, match=f"status 429.*{said}"):
        headrace.open(model.url, engine=engine(retry_seconds=1))


@pytest.mark.parametrize(
    ("status", "error"), [(401, PermissionError), (403, PermissionError), (404, FileNotFoundError)]
)
def test_a_refusal_is_not_retried_and_does_not_echo_the_query(web, model, status, error):
    web.script = when(bool, lambda request: request.answer(status, xml_error("No", request.path)))
    with pytest.raises(error, match=rf"{model.url}: .*status {status} .No: .*; ") as caught:
        headrace.load(f"{model.url}?token=hush%2Fhush", "cpu")
    assert isinstance(caught.value, headrace.Error)
    assert "hush" not in str(caught.value)
    packed_forms = ["/model.safetensors.hrpack", "/model.hrpack"] if status == 404 else []
    assert [each.path.partition("?")[0] for each in web.seen] == [
        "/model.safetensors",
        *packed_forms,
    ]


def test_a_server_that_is_not_there_is_named(own_network):
    with pytest.raises(headrace.StorageError, match=r"connect.*after 3 tries.*check the address"):
        headrace.load(f"http://127.0.0.1:{free_port()}/model.safetensors", "cpu")


def whole(request):
    del request.headers["Range"]
    request.serve()


def shifted(request):
    request.headers.replace_header("Range", "bytes=1-60000")
    request.serve()


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    ("lie", "said"),
    [
        (whole, "ignores the Range header"),
        (shifted, "with status 206 and the range 'bytes 1-"),
        (lambda request: request.serve(Content_Range=""), "the range ''"),
        (lambda request: request.serve(Content_Encoding="gzip"), "compresses it with gzip"),
        (lambda request: request.answer(302, Location=request.path), "redirects in a loop"),
        (lambda request: request.answer(302, Location="file:///nothing"), "redirects to file://"),
    ],
)
def test_other_bytes_than_were_asked_for_are_an_error(web, model, first, lie, said):
    web.script = when(lambda request: request.number >= first, lie)
    with pytest.raises(headrace.StorageError, match=said):
        headrace.load(model.url, "cpu")


def test_a_small_file_needs_no_ranges_and_a_short_range_is_completed(web, model):
    def at_most_one_megabyte(request):
        begin, end = map(int, request.headers["Range"][6:].split("-"))
        request.headers.replace_header("Range", f"bytes={begin}-{min(end, begin + MiB)}")

    web.script = at_most_one_megabyte
    assert_same(headrace.load(model.url, "cpu"), model.tensors)
    headrace.save({"rows": model.tensors["rows"]}, web.folder / "small")
    web.script = when(bool, whole)
    assert_same(headrace.load(f"{web.url}/small", "cpu"), {"rows": model.tensors["rows"]})


@pytest.mark.parametrize("kind", ["precondition", "tag", "weak tag", "date"])
def test_an_object_that_changes_is_an_error(web, model, kind):
    def script(request):
        if request.number == 3:
            (web.folder / "new").write_bytes(model.path.read_bytes()[: -len(SPECS)] + b"other")
            os.replace(web.folder / "new", model.path)
        if kind != "precondition":
            del request.headers["If-Match"]
        version = str(model.path.stat().st_ino)
        dates = [f"Mon, 01 Jan 2024 00:00:0{int(request.number >= n)} GMT" for n in (0, 3)]
        changed = {
            "weak tag": {"ETag": f'W/"{version}"', "Last_Modified": dates[0]},
            "date": {"ETag": "", "Last_Modified": dates[1]},
        }
        request.serve(**changed.get(kind, {}))
        return True

    web.script = script
    with pytest.raises(headrace.StorageError, match="was changed while it was being read"):
        headrace.load(model.url, "cpu", engine=engine(connections=1))


def test_a_part_or_a_refusal_is_not_taken_for_the_whole_object(web, model):
    web.script = when(bool, lambda request: request.serve(200))
    assert_same(headrace.load(model.url, "cpu"), model.tensors)
    web.script = when(bool, lambda request: request.answer(416, Content_Range="bytes */1000"))
    with pytest.raises(headrace.StorageError, match="status 416"):
        headrace.open(model.url)


def test_a_failing_end_of_a_redirect_is_given_up_for_another(web, model, start_server):
    front, sick = start_server(), start_server()
    sick.script = when(lambda request: request.number > 0, PASSING["http_503"])
    ends = iter([f"{sick.url}/model.safetensors"])
    front.script = when(bool, lambda request: request.answer(302, Location=next(ends, model.url)))
    assert_same(headrace.load(f"{front.url}/model", "cpu"), model.tensors)


def test_a_stalled_server_holds_up_no_other_work(web, model, start_server):
    shared = engine(chunk_size="128KiB", retry_seconds=3600)
    web.latency = 0.1
    web.script = when(lambda request: request.number > 0, PASSING["stalled"])
    transfer = headrace.open(model.url, engine=shared).read(bytearray(model.size), 0)
    for source in (model.path, f"{start_server().url}/model.safetensors"):
        assert_same(headrace.load(source, "cpu", engine=shared), model.tensors)
    assert not transfer.done()
    transfer.cancel()


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("front", ["command", "python"])
def test_ctrl_c_ends_a_wait_for_a_server(web, model, command, first, front):
    web.script = when(lambda request: request.number >= first, PASSING["stalled"])
    script = "import sys, headrace; headrace.load(sys.argv[1], framework='np')"
    program = (
        [command, "load", "--device=cpu"] if front == "command" else [sys.executable, "-c", script]
    )
    variables = os.environ | {"HEADRACE_RETRY_SECONDS": "3600"}
    with subprocess.Popen([*program, model.url], env=variables, stderr=subprocess.PIPE) as process:
        try:
            while len(web.seen) <= first and process.poll() is None:
                time.sleep(0.01)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
        finally:
            process.kill()
