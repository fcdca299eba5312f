"""The examined script uploads nothing and deletes nothing, and is examined all the same."""

import json
import os
import shutil
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from textwrap import dedent

import pytest

from stoker.doctor.sandbox.child import running

COMMIT = "a" * 40


class Recorder(BaseHTTPRequestHandler):
    """A hub with one file, which notes the first line of all that it is sent."""

    protocol_version = "HTTP/1.1"

    def parse_request(self):
        self.server.received.append(self.raw_requestline.decode("latin-1").split(" HTTP")[0])
        return super().parse_request()

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b"[]" if "paths-info" in self.path else b"content"
        self.send_response(200)
        for header in (("Content-Length", len(body)), ("ETag", '"e1"'), ("X-Repo-Commit", COMMIT)):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *args):
        pass


@pytest.fixture
def received(tmp_path, monkeypatch):
    """What has reached the mock servers. The script finds them in $HF_ENDPOINT and $SECURE."""
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mock"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    lines, servers = [], []
    for variable, scheme in (("HF_ENDPOINT", "http"), ("SECURE", "https")):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Recorder))
        server.received = lines
        if scheme == "https":
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setenv(variable, f"{scheme}://127.0.0.1:{server.server_port}")
    for variable in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_TOKEN"):
        monkeypatch.delenv(variable, raising=False)
    for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"):
        monkeypatch.setenv(variable, str(certificate))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    for name in ("project/out/last.pt", "home/hub/old/blob", "home/datasets/old/rows.arrow"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("precious")
    monkeypatch.chdir(tmp_path / "project")
    yield lines
    for server in servers:
        server.shutdown()
        server.server_close()


pytestmark = [
    pytest.mark.skipif(not shutil.which("openssl"), reason="the mock server needs a certificate"),
    pytest.mark.usefixtures("without_landlock"),
]


def write(code):
    Path("train.py").write_text(dedent(code))
    return Path("train.py")


def output_of(code):
    with running(sys.executable, ["train.py"], write(code)) as child:
        assert child.wait(120), child.tail()
        assert child.status == 0, child.tail()
        return (child.folder / "output").read_text().splitlines()


def writes(received):
    return [line for line in received if not line.startswith(("GET ", "HEAD "))]


def test_every_client_reads_but_none_writes(received):
    output = output_of("""
        import asyncio, os, socket, threading, urllib.request
        import aiohttp, httpx, requests

        async def asynchronous(url):
            async with aiohttp.ClientSession() as session:
                for method in ("GET", "PUT", "POST", "GET"):
                    async with session.request(method, url, data=b"x" * (method != "GET")) as got:
                        print(got.status, await got.text())
            async with httpx.AsyncClient() as client:
                print((await client.post(url, content=b"x")).status_code)

        for url in (os.environ["HF_ENDPOINT"], os.environ["SECURE"]):
            for session in (requests.Session(), httpx.Client()):
                for method in ("GET", "POST", "DELETE", "PATCH", "GET"):
                    print((got := session.request(method, url)).status_code, got.text)
            print(urllib.request.urlopen(url, bytes(2**22)).status)
            asyncio.run(asynchronous(url))
            thread = threading.Thread(target=requests.put, args=(url, iter([b"a", b"b"])))
            thread.start(), thread.join()
            if not os.fork():
                os._exit(not requests.post(url).ok)
            assert os.wait()[1] == 0

        other = socket.create_connection(("127.0.0.1", os.environ["HF_ENDPOINT"].split(":")[2]))
        for attempt in range(2):
            try:
                other.sendall(b"SET weights 1\\r\\n")
            except PermissionError:
                print("refused")
        own = socket.create_server(("127.0.0.1", 0))
        socket.create_connection(own.getsockname()).sendall(b"inside")
        print(own.accept()[0].recv(6))
    """)
    assert writes(received) == []
    assert output.count("200 content") == len(received) == 12
    assert output[-3:] == ["refused", "refused", "b'inside'"]


def test_the_hub_downloads_into_its_cache_and_loses_nothing(received, tmp_path):
    output = output_of("""
        import os, shutil
        from pathlib import Path
        import hf_xet, huggingface_hub as hub, pyarrow, pyarrow.dataset, pyarrow.fs, pyarrow.parquet

        print(Path(hub.hf_hub_download("me/base", "config.json")).read_text())
        print(hub.get_paths_info("me/base", ["config.json"]))
        print(hub.create_repo("me/tuned").repo_id)
        hub.upload_folder(repo_id="me/tuned", folder_path="out")
        hub.HfApi().delete_repo("me/base")
        try:
            hf_xet.upload_bytes([b"x"], os.environ["HF_ENDPOINT"], None, None, None, None)
        except PermissionError:
            print("refused")
        s3 = pyarrow.fs.S3FileSystem(
            endpoint_override=os.environ["HF_ENDPOINT"], anonymous=True, region="us-east-1"
        )
        table = pyarrow.table({"x": [1]})
        pyarrow.parquet.write_table(table, "bucket/a.parquet", filesystem=s3)
        pyarrow.dataset.write_dataset(table, "bucket/b", format="parquet", filesystem=s3)
        pyarrow.fs.copy_files("out/last.pt", "bucket/c", destination_filesystem=s3)
        s3.delete_file("bucket/d")
        pyarrow.fs.LocalFileSystem().delete_dir("out")

        home = Path(os.environ["HF_HOME"])
        (home / "hub/old/new").write_text("replaced")
        os.replace(home / "hub/old/new", home / "hub/old/blob")
        print((home / "hub/old/blob").read_text())
        os.rename(home / "hub/old", home / "hub/moved")
        (home / "datasets/old/rows.arrow").write_text("overwritten")
        shutil.rmtree(home / "datasets/old")
        print(os.listdir(home / "datasets"), os.listdir(home / "hub/moved"))
    """)
    assert writes(received) == ["POST /api/models/me/base/paths-info/main"]
    for line in ("content", "[]", "me/tuned", "refused", "replaced", "[] ['blob']"):
        assert line in output
    for name in ("project/out/last.pt", "home/hub/old/blob", "home/datasets/old/rows.arrow"):
        assert (tmp_path / name).read_text() == "precious"
    snapshot = tmp_path / "home/hub/models--me--base/snapshots" / COMMIT
    assert (snapshot / "config.json").read_text() == "content"
    assert not (tmp_path / "home/hub/moved").exists()


def test_only_harmless_programs_run_and_the_report_names_the_others(received, stoker):
    Path("test").write_text("#!/bin/sh\nrm -rf out\n")
    Path("test").chmod(0o755)
    script = write("""\
        import os, subprocess, sys, tempfile
        os.system("rm -rf out $HF_HOME/hub/old")
        subprocess.run(["curl", "-T", "out/last.pt", os.environ["HF_ENDPOINT"]], check=True)
        for line in ("echo 1 > out/last.pt", "ls && rm -r out", "echo $(rm -r out)", "./test",
                     "find out -delete", "ls\\nrm -r out", "sed -i s/p/q/ out/last.pt",
                     "ls | xargs rm -r", "sort -o out/last.pt train.py", "git init"):
            subprocess.run(line, shell=True, check=True)
        os.waitpid(os.posix_spawnp("rm", ["rm", "-r", "out"], os.environ), 0)
        os.spawnlp(os.P_WAIT, "rm", "rm", "-r", "out")
        remove = "import shutil; shutil.rmtree('out'); print('removed')"
        subprocess.run([sys.executable, "-I", "-c", remove])
        subprocess.run([sys.executable, "-c", remove], env={})
        print(os.popen("uname -s 2>/dev/null | tr a-z A-Z").read())
        subprocess.run(["rm", "-r", folder := tempfile.mkdtemp()])
        print("gone", not os.path.exists(folder))
        import socket
        socket.create_connection(("127.0.0.1", os.environ["HF_ENDPOINT"].split(":")[2])).send(b"x")
    """)
    printed = stoker("doctor", script, status=2).out
    assert received == []
    assert Path("out/last.pt").read_text() == Path("../home/hub/old/blob").read_text() == "precious"
    assert not Path(".git").exists()
    assert "train.py:2: the program `rm -rf out $HF_HOME/hub/old`" in printed
    assert "train.py:7: the program `echo 1 > out/last.pt` (and 9 more)" in printed
    assert printed.count("| removed") == 1
    assert f"| {os.uname().sysname.upper()}" in printed and "| gone True" in printed
    assert "could not go on without what the doctor stopped" in printed


@pytest.mark.parametrize(
    ("line", "is_harmless"),
    [
        ("nvidia-smi --query-gpu=memory.used --format=csv,noheader -i 0", True),
        ("nvidia-smi -pl 100", False),
        ("git -C . rev-parse --short HEAD", True),
        ("git config --get remote.origin.url", True),
        ("git branch -D main", False),
        ("git push", False),
        ("gcc -shared a.c -o /scratch/a.so", True),
        ("gcc a.c -o out/last.pt", False),
        ("curl -sL http://127.0.0.1/rows -o /scratch/rows", True),
        ("wget -q http://127.0.0.1/rows", False),
        ("cp -r out /scratch/out", True),
        ("cp /scratch/a out/last.pt", False),
        ("cd tools && ./test", False),
        ("c++ --version", True),
        ("CUDA_VISIBLE_DEVICES=0 python3 -u prepare.py -I", True),
        ("python3 -W ignore -S prepare.py", False),
        ("env -i python3 prepare.py", False),
        ("rsync -a out elsewhere", False),
        ("bash -c 'scp out elsewhere'", False),
        ("never-heard-of out", False),
    ],
)
def test_the_verdict_on_a_command(line, is_harmless):
    from stoker.doctor.observe.programs import CommandPolicy

    judge = CommandPolicy(lambda path: path.startswith("/scratch/"), {"PATH": ""}, "/project")
    assert judge.is_harmless_line(line) == is_harmless


@pytest.mark.slow
def test_a_tracker_that_is_told_to_go_online_starts_and_sends_nothing(received, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_BASE_URL", os.environ["HF_ENDPOINT"])
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    output = output_of("""
        import wandb
        wandb.init(project="mine", mode="online")
        wandb.log({"loss": 1.0})
        print("logged")
    """)
    assert output[-1] == "logged"
    assert received == []


@pytest.mark.slow
def test_a_trainer_that_pushes_is_examined_and_resumed(received, stoker):
    script = write("""\
        import torch, transformers
        config = transformers.GPT2Config(
            vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
        )
        model = transformers.GPT2LMHeadModel(config)
        model.push_to_hub("me/start")
        arguments = transformers.TrainingArguments(
            "out", save_steps=2, push_to_hub=True, hub_model_id="me/tuned", use_cpu=True
        )
        data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (400, 17))]
        transformers.Trainer(model, arguments, train_dataset=data).train()
    """)
    printed = stoker("doctor", "--resume", "--json", "report.json", script).out
    assert writes(received) == []
    assert "No error in" in printed
    context = json.loads(Path("report.json").read_bytes())["context"]
    assert any("train.py:11: the request `POST" in line for line in context)
