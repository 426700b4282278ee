"""Server-side encryption and requester-pays buckets, on a MinIO that has TLS and a key service."""

import base64
import os

import pytest
from files import assert_same
from servers import Bucket, engine, when

import headrace
from benchmarks.servers.minio import KMS_KEY, run_minio
from benchmarks.servers.process import find_program

KEY = base64.b64encode(bytes(range(32))).decode()


@pytest.fixture(scope="module")
def secure_minio(tmp_path_factory, certificate):
    program = find_program("minio") or pytest.skip("needs minio")
    with run_minio(program, tmp_path_factory.mktemp("minio"), certificate) as server:
        yield server


@pytest.fixture
def secure(secure_minio, own_network, monkeypatch):
    for name, value in secure_minio.variables.items():
        monkeypatch.setenv(name, value)
    return Bucket(secure_minio)


def save_both_ways(model, folder, own):
    """The shard of "large" is a multipart upload, and the other files are single requests."""
    headrace.save(model.tensors, folder, max_shard_size="1MB", engine=own)


@pytest.mark.parametrize(
    ("options", "method"),
    [({"s3_encryption": "AES256"}, "AES256"), ({"s3_kms_key_id": KMS_KEY}, "aws:kms")],
)
def test_every_object_of_a_save_is_encrypted(secure, model, options, method):
    own = engine(**options)
    save_both_ways(model, f"{secure.url}/model/", own)
    heads = [secure.client.head_object(Bucket=secure.name, Key=key) for key in secure.listed()]
    assert {head.get("ServerSideEncryption") for head in heads} == {method}
    assert_same(headrace.load(f"{secure.url}/model/", "cpu", engine=own), model.tensors)


def test_a_customer_s_key_is_needed_to_read_what_it_wrote(secure, model):
    own, folder = engine(s3_customer_key=KEY), f"{secure.url}/model/"
    for _ in range(2):
        save_both_ways(model, folder, own)
    assert_same(headrace.load(folder, "cpu", engine=own), model.tensors)
    for key in secure.listed():
        head = secure.client.head_object(
            Bucket=secure.name,
            Key=key,
            SSECustomerAlgorithm="AES256",
            SSECustomerKey=bytes(range(32)),
        )
        assert head["SSECustomerAlgorithm"] == "AES256"
    with pytest.raises(headrace.StorageError, match="needs the option s3_customer_key"):
        headrace.load(folder, "cpu")
    other = base64.b64encode(os.urandom(32)).decode()
    with pytest.raises(headrace.StorageError) as caught:
        headrace.load(folder, "cpu", engine=engine(s3_customer_key=other))
    assert other not in str(caught.value)
    assert KEY not in repr(headrace.Options(s3_customer_key=KEY))


def test_the_command_copies_a_plain_object_to_one_under_a_key(secure, model, run, monkeypatch):
    plain, secret = secure.put("plain.safetensors", model.path.read_bytes()), f"{secure.url}/secret"
    monkeypatch.setenv("HEADRACE_S3_CUSTOMER_KEY", KEY)
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    done = run("cp", plain, secret)
    assert done.returncode == 0, done.stderr
    assert run("load", secret).returncode == 0
    monkeypatch.delenv("HEADRACE_S3_CUSTOMER_KEY")
    assert "s3_customer_key" in run("load", secret).stderr


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"s3_customer_key": KEY}, "needs an endpoint with https"),
        ({"s3_customer_key": "hush"}, "32 bytes in base64"),
        ({"s3_customer_key": "hush" * 11}, "32 bytes in base64"),
        ({"s3_customer_key": KEY, "s3_encryption": "AES256"}, "cannot be combined"),
        ({"s3_encryption": "kms"}, "use AES256, aws:kms or"),
        ({"s3_encryption": "AES256", "s3_kms_key_id": "a"}, "needs s3_encryption to be aws:kms"),
        ({"s3_kms_key_id": "a\r\nb: c"}, "control character"),
    ],
)
def test_bad_options_are_refused_before_any_request(bucket, gateway, model, options, said):
    with pytest.raises(headrace.ArgumentError, match=said) as caught:
        headrace.save(model.tensors, f"{bucket.url}/a.safetensors", engine=engine(**options))
    assert "hush" not in str(caught.value)
    assert not gateway.seen


def test_every_request_accepts_the_charges_of_a_requester_pays_bucket(bucket, gateway, model):
    def is_unpaid(request):
        is_signed = "x-amz-request-payer" in request.headers["Authorization"]
        return request.headers["x-amz-request-payer"] != "requester" or not is_signed

    gateway.script = when(is_unpaid, lambda request: request.answer(403))
    own, folder = engine(s3_requester_pays=True), f"{bucket.url}/model/"
    for _ in range(2):
        save_both_ways(model, folder, own)
    assert_same(headrace.load(folder, "cpu", engine=own), model.tensors)
    assert {each.method for each in gateway.seen} == {"GET", "PUT", "POST", "DELETE"}
    assert not [each for each in gateway.seen if is_unpaid(each)]
    with pytest.raises(PermissionError, match="needs the option s3_requester_pays"):
        headrace.load(folder, "cpu")
