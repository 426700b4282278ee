"""Reading from a real S3 server, which checks signatures."""

import concurrent.futures
import datetime
import json
import threading

import pytest
from files import assert_same
from servers import engine, when, xml_error

import headrace

KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


@pytest.fixture
def url(bucket, model):
    return bucket.put("model.safetensors", model.path.read_bytes())


@pytest.fixture
def no_keys(url, monkeypatch):
    for name in KEYS:
        monkeypatch.delenv(name)


@pytest.fixture
def session(minio):
    return minio.session()


@pytest.mark.parametrize("key", ["plain", "a b/c+d/é%20&x=1?#;'(!)~.safetensors"])
def test_an_object_by_any_key(bucket, model, device, key):
    loaded = headrace.load(bucket.put(key, model.path.read_bytes()), device)
    assert_same(loaded, model.tensors)
    assert loaded.report.routes == {"remote": loaded.report.bytes}


def test_a_folder_is_listed_over_several_pages(bucket, model):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda i: bucket.put(f"a b+c/{i}.txt", b""), range(1010)))
    bucket.put("a b+c/z z+.safetensors", model.path.read_bytes())
    bucket.put("a b+c/below/other.safetensors", b"not of this folder")
    for folder in ("a b+c", "a b+c/"):
        assert_same(headrace.load(f"{bucket.url}/{folder}", "cpu"), model.tensors)


def test_a_presigned_url_needs_no_credentials(bucket, model, no_keys):
    place = {"Bucket": bucket.name, "Key": "model.safetensors"}
    signed = bucket.client.generate_presigned_url("get_object", place)
    assert_same(headrace.load(signed, "cpu"), model.tensors)
    with pytest.raises(PermissionError, match=r"status 403.*sign it again") as caught:
        headrace.load(signed.replace("Expires=3600", "Expires=3601"), "cpu")
    assert "X-Amz" not in str(caught.value)


def test_a_public_bucket_needs_no_credentials_and_no_listing(bucket, model, url, no_keys):
    with pytest.raises(PermissionError, match="no credentials were found"):
        headrace.load(url, "cpu")
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    rule["Resource"] = f"arn:aws:s3:::{bucket.name}/*"
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    bucket.client.put_bucket_policy(Bucket=bucket.name, Policy=policy)
    assert_same(headrace.load(bucket.url, "cpu"), model.tensors)


def test_a_session_token_is_sent_and_checked(url, model, session, monkeypatch):
    monkeypatch.setenv(KEYS[0], session["AccessKeyId"])
    monkeypatch.setenv(KEYS[1], session["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", session["SessionToken"])
    assert_same(headrace.load(url, "cpu"), model.tensors)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hush-hush")
    with pytest.raises(PermissionError, match="get new credentials"):
        headrace.load(url, "cpu")


@pytest.mark.parametrize(
    ("variable", "value", "said"),
    [
        (KEYS[0], "hush-hush", "403 .InvalidAccessKeyId.*check the access key"),
        (KEYS[1], "hush-hush", "403 .SignatureDoesNotMatch.*check the secret"),
        ("AWS_DEFAULT_REGION", "us-west-2", "400 .*set AWS_REGION=eu-west-3"),
    ],
)
def test_a_wrong_setting_is_named_at_once(url, gateway, monkeypatch, variable, value, said):
    monkeypatch.setenv(variable, value)
    with pytest.raises(headrace.StorageError, match=f"{url}: .*{said}") as caught:
        headrace.load(url, "cpu")
    assert "hush" not in str(caught.value)
    assert len(gateway.seen) == 1


def test_what_is_not_there_is_named(bucket):
    for url, said in [
        (f"{bucket.url}/x.safetensors", "404 .NoSuchKey"),
        (f"{bucket.url}/folder", "404 .NoSuchKey"),
        (f"{bucket.url}/folder/", "holds no safetensors"),
        ("s3://no-such-bucket/folder", "404 .NoSuchBucket.*check the bucket's name"),
    ]:
        with pytest.raises(FileNotFoundError, match=f"{url}: .*{said}"):
            headrace.load(url, "cpu")


def test_a_region_that_is_not_given_is_found_once(url, model, gateway, monkeypatch):
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert_same(headrace.load(url, "cpu"), model.tensors)
    assert ["/us-east-1/" in each.headers["Authorization"] for each in gateway.seen].count(
        True
    ) == 1


def test_options_beat_the_variables(url, model, minio, web, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    own = engine(s3_endpoint=minio.endpoint + "/", s3_region=minio.region)
    assert_same(headrace.load(url, "cpu", engine=own), model.tensors)


def test_a_bucket_can_be_named_in_the_host(bucket, web, model):
    own = engine(s3_endpoint=f"http://localhost:{web.server_port}", s3_path_style=False)
    assert_same(headrace.load("s3://name/model.safetensors", "cpu", engine=own), model.tensors)
    assert web.seen[0].headers["Host"] == f"name.localhost:{web.server_port}"


def test_credentials_do_not_follow_a_redirect(url, web, model, gateway, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hush-hush")
    gateway.script = when(bool, lambda request: request.answer(307, Location=model.url))
    assert_same(headrace.load(url, "cpu"), model.tensors)
    assert gateway.seen[0].headers["x-amz-security-token"] == "hush-hush"
    names = {name.lower() for request in web.seen for name in request.headers}
    assert not [name for name in names if name.startswith(("x-amz", "authorization"))]


def test_an_object_that_is_replaced_is_an_error(bucket, url, model):
    with headrace.safe_open(url, "pt", "cpu") as file:
        bucket.put("model.safetensors", model.path.read_bytes()[:-1] + b"x")
        with pytest.raises(headrace.StorageError, match=r"was changed.*412"):
            file.get_tensor("rows")


@pytest.mark.parametrize("saved", ["{}", "\ufeff{}", "crlf", "indented"])
def test_the_command_reads_a_profile(url, minio, no_keys, run, tmp_path, monkeypatch, saved):
    texts = {
        "credentials": f"[default]\naws_access_key_id=no\n; a note\n[work]\n"
        f"AWS_ACCESS_KEY_ID={minio.key_id}\naws_secret_access_key = {minio.secret}",
        "config": f"[profile work]\ns3 =\n  addressing_style = path\n"
        f"region = {minio.region} # Paris\nendpoint_url = {minio.endpoint}\n",
    }
    (tmp_path / "home/.aws").mkdir(parents=True)
    for name, text in texts.items():
        ways = {"crlf": text.replace("\n", "\r\n"), "indented": text.replace("\n", " \n\t")}
        (tmp_path / "home/.aws" / name).write_bytes(ways.get(saved, saved.format(text)).encode())
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert run("inspect", url).returncode == 0
    monkeypatch.setenv("AWS_PROFILE", "play")
    assert "profile 'play' does not exist" in run("inspect", url).stderr


@pytest.fixture
def config(url, web, tmp_path, monkeypatch):
    """AWS's config file. A request for AWS itself would end at the proxy `web`."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("https_proxy", web.url)
    return tmp_path / "config"


def test_a_services_section_sets_the_endpoint(url, model, minio, web, config, run):
    config.write_text(
        f"[services other]\ns3 =\n  endpoint_url = {web.url}\n"
        f"[default]\nservices = own\nendpoint_url = {web.url}\n"
        f"[services own]\ns3 =\n  endpoint_url = {minio.endpoint}\n"
        f"sts =\n  endpoint_url = {web.url}\n"
    )
    assert_same(headrace.load(url, "cpu"), model.tensors)
    assert run("inspect", url).returncode == 0
    assert not web.seen


@pytest.mark.parametrize(
    ("profile", "said"), [("default", "services section 'own'"), ("typo", "'typo' does not exist")]
)
def test_an_endpoint_that_cannot_be_found_is_not_taken_for_awss(
    url, config, monkeypatch, profile, said
):
    config.write_text("[default]\nservices = own\n")
    monkeypatch.setenv("AWS_PROFILE", profile)
    with pytest.raises(headrace.ArgumentError, match=said):
        headrace.load(url, "cpu")


def test_configured_endpoints_can_be_ignored(url, web, config, monkeypatch):
    config.write_text(f"[default]\nendpoint_url = {web.url}\n")
    monkeypatch.setenv("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true")
    with pytest.raises(headrace.StorageError, match="the proxy answered"):
        headrace.open(url, engine=engine())


@pytest.mark.parametrize("name", ["data--usw2-az1--x-s3", "point--usw2-az1--xa-s3"])
def test_s3_express_is_refused_before_any_request(gateway, model, name):
    for job in (lambda at: headrace.load(at, "cpu"), lambda at: headrace.save(model.tensors, at)):
        with pytest.raises(headrace.ArgumentError, match="S3 Express"):
            job(f"s3://{name}/model.safetensors")
    assert not gateway.seen


@pytest.mark.parametrize(
    ("status", "code", "said"),
    [
        (403, "AccessDenied", "s3_requester_pays.*s3_encryption"),
        (400, "InvalidRequest", "s3_customer_key"),
    ],
)
def test_a_bucket_that_needs_other_headers_is_named(url, gateway, status, code, said):
    gateway.script = when(bool, lambda request: request.answer(status, xml_error(code)))
    with pytest.raises(headrace.StorageError, match=said):
        headrace.load(url, "cpu")


def test_python_follows_botocore(url, model, session, no_keys, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path}/keys\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with pytest.raises(headrace.StorageError, match="botocore cannot get credentials"):
        headrace.load(url, "cpu", engine=engine())
    (tmp_path / "keys").write_text(json.dumps(session | {"Version": 1}, default=str))
    assert_same(headrace.load(url, "cpu"), model.tensors)


def test_a_callback_is_asked_again_when_a_token_expires_in_mid_load(
    url, model, minio, session, gateway
):
    answers = [session, {"AccessKeyId": minio.key_id, "SecretAccessKey": minio.secret}]
    gateway.script = when(
        lambda request: request.number > 0 and "x-amz-security-token" in request.headers,
        lambda request: request.answer(400, xml_error("ExpiredToken")),
    )
    own = engine(credentials=lambda: answers.pop(0))
    assert_same(headrace.load(url, "cpu", engine=own), model.tensors)
    assert not answers
    with pytest.raises(headrace.StorageError, match=r"400 .ExpiredToken.*get new credentials"):
        headrace.load(url, "cpu", engine=engine(credentials=lambda: session))


def test_a_callback_is_asked_again_before_its_credentials_expire(url, session):
    calls = threading.Semaphore(0)

    def credentials():
        calls.release()
        return session | {"Expiration": datetime.datetime.now(datetime.timezone.utc)}

    own = engine(credentials=credentials)
    headrace.open(url, engine=own)
    assert calls.acquire(timeout=0)
    assert any(headrace.open(url, engine=own) and calls.acquire(timeout=0.05) for _ in range(200))


@pytest.mark.parametrize(
    ("callback", "said"),
    [
        (lambda: 1 / 0, "callback raised ZeroDivisionError"),
        (lambda: ("hush", "hush"), "must return a mapping"),
        (lambda: {"AccessKeyId": "a\r\nb: hush", "SecretAccessKey": "hush"}, "control character"),
        (lambda: threading.Event().wait(3), "no credentials came within 1 s"),
    ],
)
def test_a_bad_callback_is_named(url, callback, said):
    with pytest.raises(headrace.Error, match=f"{url}: .*{said}") as caught:
        headrace.load(url, "cpu", engine=engine(credentials=callback, retry_seconds=1))
    assert "hush" not in str(caught.value)
