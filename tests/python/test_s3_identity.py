"""Each source of AWS's credentials, as the command finds it. Every service is a mock on loopback,
and MinIO checks the credentials that come of it."""

import datetime
import hashlib
import json
import shlex
import ssl
import subprocess
import time
import urllib.parse

import pytest
from servers import when, xml_error

ROLE = "arn:aws:iam::0:role/reader"


@pytest.fixture
def url(bucket, model, minio, monkeypatch):
    """An object, with no keys in the environment. Only S3's requests go to MinIO."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", minio.endpoint)
    return bucket.put("model.safetensors", model.path.read_bytes())


@pytest.fixture
def service(start_server, url, monkeypatch):
    """It stands for STS and SSO, and is the proxy at which a request for AWS itself ends."""
    server = start_server()
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv("https_proxy", server.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return server


@pytest.fixture
def config(url, tmp_path):
    (tmp_path / "home/.aws").mkdir(parents=True)
    return tmp_path / "home/.aws/config"


@pytest.fixture
def session(minio):
    return minio.session()


def answer(status, body):
    return when(bool, lambda request: request.answer(status, body.encode()))


def as_json(session, **more):
    expiration = session["Expiration"].strftime("%Y-%m-%dT%H:%M:%SZ")
    return json.dumps(session | {"Token": session["SessionToken"], "Expiration": expiration} | more)


def as_web_identity(session):
    fields = "".join(f"<{k}>{v}</{k}>" for k, v in json.loads(as_json(session)).items())
    name = "AssumeRoleWithWebIdentity"
    result = f"<{name}Result><Credentials>{fields}</Credentials></{name}Result>"
    return f"<{name}Response>{result}</{name}Response>"


def assert_loads(run, url):
    done = run("load", url)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def token_file(service, session, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("the-pods-token")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", ROLE)
    service.script = answer(200, as_web_identity(session))


@pytest.mark.parametrize("has_region", [True, False])
def test_a_service_account_s_token_is_exchanged_once(
    url, service, token_file, run, monkeypatch, has_region
):
    if not has_region:
        monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert_loads(run, url)
    (request,) = service.seen
    sent = sent_to_sts(request)
    assert (sent["RoleArn"], sent["WebIdentityToken"]) == (ROLE, "the-pods-token")
    assert request.headers["Host"] == service.url.removeprefix("http://")


def test_a_refused_token_is_named_with_the_status(url, service, token_file, run):
    service.script = answer(403, xml_error("AccessDenied").decode())
    said = run("load", url).stderr
    assert "gave no credentials (status 403: AccessDenied: It failed)" in said
    assert "the-pods-token" not in said


def test_a_token_goes_to_the_region_s_sts_through_the_proxy(
    url, service, token_file, run, monkeypatch
):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    service.script = answer(403, "")
    assert "the web identity token in" in run("load", url).stderr
    assert {(each.method, each.path) for each in service.seen} == {
        ("CONNECT", "sts.eu-west-3.amazonaws.com:443")
    }


@pytest.fixture
def secure_sts(service, certificate, monkeypatch):
    """The endpoint for all other services has the same host, without TLS."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate / "public.crt", certificate / "private.key")
    service.socket = context.wrap_socket(service.socket, server_side=True)
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", service.url.replace("http:", "https:"))


def test_the_systems_certificates_count_for_sts(
    url, token_file, secure_sts, certificate, own_mounts, command, monkeypatch
):
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    script = 'mount --bind "$1" /etc/ssl/certs/ca-certificates.crt && exec "$0" load "$2"'
    words = [*own_mounts, "sh", "-c", script, command, certificate / "public.crt", url]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_token_goes_only_to_a_server_that_is_trusted(
    url, service, token_file, secure_sts, certificate, run, monkeypatch
):
    monkeypatch.setenv("HEADRACE_RETRY_SECONDS", "9")  # less than s2n's least delay after an error
    said = run("load", url).stderr
    assert "TLS" in said
    assert "AWS_CA_BUNDLE" in said
    assert not service.seen
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate / "public.crt"))
    assert_loads(run, url)


@pytest.mark.parametrize("indent", ["", "  "])
def test_a_role_is_assumed_with_another_profile_s_keys(
    url, minio, config, start_server, run, monkeypatch, indent
):
    sts = start_server(minio.endpoint)
    lines = [
        *("[profile my role]", f"ROLE_ARN = {ROLE}", "source_profile = my keys", "services = own"),
        *("[profile my keys]", f"aws_access_key_id: {minio.key_id}"),
        f"aws_secret_access_key = {minio.secret}",
        *("[services own]", "sts =", f"  endpoint_url = {sts.url}"),
    ]
    config.write_text("".join(f"{indent}{line}\r\n" for line in lines))
    monkeypatch.setenv("AWS_PROFILE", "my role")
    assert_loads(run, url)
    assert [b"Action=AssumeRole&" in each.body + b"&" for each in sts.seen] == [True]


def sent_to_sts(request):
    return dict(urllib.parse.parse_qsl(request.body.decode()))


@pytest.fixture
def sts(service, session):
    def script(request):
        reply = as_web_identity(session).replace(
            "AssumeRoleWithWebIdentity", sent_to_sts(request)["Action"]
        )
        request.answer(200, reply.encode())
        return True

    service.script = script
    return service


@pytest.mark.parametrize("caller", ["the command", "botocore"])
def test_a_chain_of_roles_starts_from_its_own_source_and_not_the_pod_s(
    url, token_file, sts, config, run, python, tmp_path, monkeypatch, caller
):
    (tmp_path / "own").write_text("the-profiles-token")
    config.write_text(
        f"[default]\nrole_arn = {ROLE}3\nsource_profile = b\nduration_seconds = 7200\n"
        "external_id = the-id\nrole_session_name = the-session\n"
        f"[profile b]\nrole_arn = {ROLE}2\nsource_profile = a\n"
        f"[profile a]\nrole_arn = {ROLE}1\nweb_identity_token_file = {tmp_path}/own\n"
    )
    monkeypatch.setenv("AWS_REGION", "eu-west-3")
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    if caller == "botocore":
        python("import headrace, sys; headrace.open(sys.argv[1]).close()", url)
    else:
        assert_loads(run, url)
    first, second, third = map(sent_to_sts, sts.seen)
    assert (first["RoleArn"], first["WebIdentityToken"]) == (f"{ROLE}1", "the-profiles-token")
    assert (second["RoleArn"], third["RoleArn"]) == (f"{ROLE}2", f"{ROLE}3")
    settings = [third[name] for name in ("DurationSeconds", "ExternalId", "RoleSessionName")]
    assert settings == ["7200", "the-id", "the-session"]
    assert "/eu-west-3/sts/" in sts.seen[-1].headers["Authorization"]


def test_a_busy_sts_is_asked_again(url, token_file, sts, run):
    usual, busy = sts.script, answer(503, "")
    sts.script = lambda request: (busy if request.number < 2 else usual)(request)
    assert_loads(run, url)
    assert len(sts.seen) == 3


def test_a_process_gets_its_arguments_as_the_aws_cli_gives_them(
    url, config, session, run, tmp_path
):
    (tmp_path / "the keys").write_text(as_json(session, Version=1))
    (tmp_path / "give").write_text('printf "%s\\n" "$@" >"$0.arguments"; cat "$1"')
    words = rf"""'{tmp_path}/the keys' a$b x?a=1&b=2;c "d \" \e" f\ g '' h"i"'\j'"""
    config.write_text(f"[default]\ncredential_process = sh {tmp_path}/give {words}\n")
    assert_loads(run, url)
    assert (tmp_path / "give.arguments").read_text().splitlines() == shlex.split(words)


def test_an_sso_login_gives_credentials(url, service, config, session, run):
    config.write_text(
        "[default]\nsso_session = work\nsso_account_id = 012345678901\nsso_role_name = reader\n"
        "[sso-session work]\nsso_region = us-east-1\nsso_start_url = https://example.com/start\n"
    )
    assert "run 'aws sso login'" in run("load", url).stderr
    saved = config.parent / "sso/cache" / f"{hashlib.sha1(b'work').hexdigest()}.json"
    saved.parent.mkdir(parents=True)
    saved.write_text(json.dumps({"accessToken": "the-login", "expiresAt": "2099-01-01T00:00:00Z"}))
    keys = {name[0].lower() + name[1:]: value for name, value in session.items()}
    keys["expiration"] = int(session["Expiration"].timestamp() * 1000)
    service.script = answer(200, json.dumps({"roleCredentials": keys}))
    assert_loads(run, url)
    assert service.seen[0].headers["x-amz-sso_bearer_token"] == "the-login"


@pytest.fixture
def container(service, session, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{service.url}/v1/credentials")
    service.script = answer(200, as_json(session))
    return service


def test_a_pod_s_identity_is_asked_for_with_its_token(url, container, run, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("the-pods-token")
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(tmp_path / "token"))
    assert_loads(run, url)
    assert [each.headers["Authorization"] for each in container.seen] == ["the-pods-token"]


def test_a_pod_s_token_with_a_line_break_is_named(url, container, run, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("the-pods-token\n")
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(tmp_path / "token"))
    assert "has a line break" in run("load", url).stderr


def test_a_container_s_untrusted_service_is_named(url, container, secure_sts, run, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", container.url.replace("http", "https"))
    said = run("load", url).stderr
    assert "the container's credential service" in said
    assert "AWS_CA_BUNDLE" in said


def test_credentials_that_a_server_refuses_are_fetched_again(
    url, container, minio, start_server, run, monkeypatch
):
    gateway = start_server(minio.endpoint)
    gateway.script = when(
        lambda request: request.number == 0,
        lambda request: request.answer(400, xml_error("ExpiredToken")),
    )
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", gateway.url)
    assert_loads(run, url)
    assert len(container.seen) == 2


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ("credential_process = sh -c 'echo log in >&2; exit 1'", "'sh' failed, and said 'log in'"),
        ("credential_process = /none", "'/none' cannot start"),
        ("credential_process = echo 'a", "a quote is not closed"),
        ("credential_process = echo {}", "its output must be JSON"),
        (f"role_arn = {ROLE}", "needs either a source_profile or a credential_source"),
        (f"role_arn = {ROLE}\nsource_profile = typo", "source_profile 'typo', which does not"),
        (f"role_arn = {ROLE}\nsource_profile = default", "leads back to it"),
        (f"role_arn = {ROLE}\nsource_profile = a\n[profile a]", "'a' has no credentials"),
        (f"role_arn = {ROLE}\nsource_profile = a\nmfa_serial = b", "needs Python with botocore"),
        (f"role_arn = {ROLE}\nsource_profile = a\nduration_seconds = 1h", "from 900 to 43200"),
        (f"role_arn = {ROLE}\nweb_identity_token_file = /none", "token in '/none': cannot read"),
        ("web_identity_token_file = /none", "needs AWS_ROLE_ARN"),
        ("sso_account_id = 1", "run 'aws sso login'"),
        ("login_session = someone", "run 'aws login'"),
        ("aws_access_key_id = a", "need both"),
    ],
)
def test_a_source_that_fails_is_not_passed_over(url, container, config, run, lines, said):
    config.write_text(f"[default]\n{lines}\n")
    assert said in run("load", url).stderr
    assert not [each for each in container.seen if each.path == "/v1/credentials"]


@pytest.fixture
def instance(service, session, monkeypatch):
    """The metadata service in its version 2, which demands a token. `role` may be None."""

    def script(request):
        roles = "/latest/meta-data/iam/security-credentials/"
        if request.command == "PUT":
            request.answer(200, b"the-token")
        elif request.headers["x-aws-ec2-metadata-token"] != "the-token":
            request.answer(401)
        elif service.role is None:
            request.answer(404)
        else:
            request.answer(200, b"reader" if request.path == roles else service.role.encode())
        return True

    service.script, service.role = script, as_json(session, Code="Success")
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", service.url)
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    return service


def test_an_instance_s_role_is_used_unless_the_service_is_disabled(
    url, instance, config, run, monkeypatch
):
    assert_loads(run, url)
    assert instance.seen[-1].path.endswith("/security-credentials/reader")
    instance.seen.clear()
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    assert "no credentials were found" in run("load", url).stderr
    config.write_text(f"[default]\nrole_arn = {ROLE}\ncredential_source = Ec2InstanceMetadata\n")
    assert "needs AWS_EC2_METADATA_DISABLED unset" in run("load", url).stderr
    assert not instance.seen


def test_an_instance_without_a_role_reads_anonymously(url, instance, run):
    instance.role = None
    assert "the instance has no role" in run("load", url).stderr
    assert instance.seen


WITHOUT_BOTOCORE = "import os, sys, time; sys.modules['botocore'] = None; import headrace\n"


def test_a_renewal_that_fails_keeps_the_role(url, instance, session, python):
    soon = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(seconds=10)
    instance.role = as_json(session | {"Expiration": soon}, Code="Success")
    usual = instance.script

    def once(request):
        usual(request)
        if request.path.endswith("/reader"):
            instance.role = None
        return True

    instance.script = once
    script = f"while time.time() < {soon.timestamp() - 2}:\n  headrace.open(sys.argv[1]).close()"
    python(WITHOUT_BOTOCORE + script + "; time.sleep(0.1)", url)
    assert [each.method for each in instance.seen].count("PUT") > 1


def test_a_forked_child_fetches_its_own_credentials(url, container, python):
    script = """
headrace.load(sys.argv[1], "cpu", framework="np")
if os.fork() == 0:
    headrace.load(sys.argv[1], "cpu", framework="np")
    os._exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert python(WITHOUT_BOTOCORE + script, url) == "7"
    assert len(container.seen) == 2


@pytest.mark.parametrize("has_botocore", [False, True])
@pytest.mark.parametrize("delay", [0.05, 1.5])
def test_a_child_that_is_forked_during_a_fetch_gets_credentials(
    url, token_file, sts, python, monkeypatch, has_botocore, delay
):
    usual = sts.script
    sts.script = lambda request: time.sleep(2 * (request.number == 0)) or usual(request)
    monkeypatch.setenv("HEADRACE_RETRY_SECONDS", "20")
    script = f"""
import threading
(thread := threading.Thread(target=lambda: headrace.open(sys.argv[1]).close())).start()
time.sleep({delay})
if os.fork() == 0:
    headrace.open(sys.argv[1]).close()
    os._exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    start = "import os, sys, time, headrace" if has_botocore else WITHOUT_BOTOCORE
    assert python(start + script, url) == "7"


def test_children_that_are_forked_all_through_a_first_job_can_work(url, token_file, python):
    script = """
import signal, threading
threading.Thread(target=lambda: headrace.open(sys.argv[1]).close()).start()
for _ in range(25):
    time.sleep(0.002)
    if os.fork() == 0:
        signal.alarm(60)
        time.sleep(0.3)  # leaves the cores to the parent
        headrace.open(sys.argv[1]).close()
        os._exit(7)
print({os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(25)})
"""
    for _ in range(3):
        assert python(WITHOUT_BOTOCORE + script, url) == "{7}"


def test_a_missing_token_is_not_taken_for_a_missing_object(url, token_file, python, tmp_path):
    (tmp_path / "token").unlink()
    script = """
try:
    headrace.open(sys.argv[1])
except OSError as error:
    print(isinstance(error, PermissionError), isinstance(error, FileNotFoundError))
"""
    assert python(WITHOUT_BOTOCORE + script, url) == "True False"
