"""The examined script changes none of the user's files, and cannot tell."""

import shutil
import socket
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from stoker.doctor.sandbox import landlock
from stoker.doctor.sandbox.child import running

MODEL = """
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 64))
rows = torch.randint(64, (400, 17))

def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The user's folder, with the checkpoints of an earlier run."""
    folder = tmp_path / "project"
    for name in ("last.pt", "log.txt", "checkpoint-1/model.safetensors", "checkpoint-900/a/b.pt"):
        (folder / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "out" / name).write_text(f"precious {name}\n")
    (folder / "latest").symlink_to("out/checkpoint-900")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture(autouse=True)
def overlay_alone(request):
    """Most tests switch the kernel's backstop off, to show that the overlay needs none."""
    if "backstop" not in request.node.name:
        request.getfixturevalue("without_landlock")


def snapshot():
    return {
        path: (path.is_file() and path.read_bytes(), path.lstat().st_mode, path.lstat().st_ctime_ns)
        for path in [Path(), *Path().rglob("*")]
    }


def write(*parts):
    script = Path("../train.py").resolve()
    script.write_text("".join(map(dedent, parts)))
    return script


def sandboxed(*parts):
    """Runs a script to its end, checks that it changed nothing, and returns what it printed."""
    script, before = write(*parts), snapshot()
    with running(sys.executable, [str(script)], script) as child:
        assert child.wait(300)
        output = (child.folder / "output").read_text()
    assert child.status == 0, output
    assert snapshot() == before
    assert not child.folder.parent.exists()
    return output


def plain(project):
    copy = shutil.copytree(project, project.with_name("copy"), symlinks=True)
    return subprocess.check_output([sys.executable, "../train.py"], cwd=copy, text=True)


@pytest.mark.parametrize("seed", range(3))
def test_random_file_operations_read_as_they_would_without_the_doctor(project, seed):
    output = sandboxed(f"""
        import os, random, shutil
        from pathlib import Path
        chance = random.Random({seed})

        def pick():
            if (found := sorted(Path().rglob("*"))) and chance.random() < 0.6:
                return chance.choice(found)
            folders = [Path(), *(p for p in found if p.is_dir())]
            return chance.choice(folders) / chance.choice(["a", "out", "last.pt", "log.txt"])

        def put(path, mode):
            with open(path, mode) as file:
                file.write(str(chance.random())[:5])

        operations = [
            *(lambda a, b, mode=mode: put(a, mode) for mode in ("w", "a", "x", "r+")),
            lambda a, b: a.mkdir(),
            lambda a, b: a.rmdir(),
            lambda a, b: a.unlink(),
            lambda a, b: a.rename(b),
            lambda a, b: os.replace(a, b),
            lambda a, b: os.truncate(a, 3),
            lambda a, b: a.is_file() and a.chmod(0o700),
            lambda a, b: a.is_file() and a.touch(),
            lambda a, b: shutil.copy2(a, b),
            lambda a, b: chance.random() < 0.3 and shutil.rmtree(a),
        ]
        for _ in range(60):
            a, b = pick(), pick()
            if any(p.is_symlink() and not p.exists() for p in (a, b)):
                continue
            try:
                chance.choice(operations)(a, b)
            except OSError:
                print("refused")
            for p in sorted(Path().rglob("*")):
                print(p, p.is_symlink(), p.is_file() and (p.read_text(), p.stat().st_mode))
    """)
    assert output == plain(project)


def test_links_descriptors_and_the_working_folder(project):
    output = sandboxed("""
        import glob, io, os, pickle, shutil, sqlite3, subprocess, sys, tarfile, tempfile
        from pathlib import Path
        Path("latest/a/b.pt").write_text("through a link")
        os.link("out/last.pt", "hard")
        os.symlink("out/log.txt", "soft")
        with io.FileIO("soft", "a") as file:
            file.write(b"more")
            print(file.name, isinstance(open("soft", "rb").raw, io.FileIO))
        folder = os.open("out", os.O_RDONLY)
        os.rename("last.pt", "old.pt", src_dir_fd=folder, dst_dir_fd=folder)
        os.fchmod(os.open("checkpoint-1/model.safetensors", os.O_RDONLY, dir_fd=folder), 0o600)
        with tempfile.NamedTemporaryFile("w", delete=False) as file:
            file.write("from the temporary folder")
        shutil.move(file.name, "out/moved")
        shutil.copytree("out", "new/out")
        with tarfile.open("out.tar", "w") as archive:
            archive.add("out")
        print(tarfile.open("out.tar").getnames())
        print(sqlite3.connect("out/runs.db").execute("create table t (x)").rowcount)
        subprocess.run([sys.executable, "-c", "open('out/log.txt', 'a').write('child')"])
        print(sorted(glob.glob("**", recursive=True)), Path("out/log.txt").read_text())
        os.chdir("new")
        print(Path.cwd().name, Path("../hard").read_text(), Path("out/moved").read_text())
        print(Path("../out/checkpoint-900/a/b.pt").read_text(), os.listdir(b"."))
        print(pickle.loads(pickle.dumps(open)) is open)
        try:
            open("missing")
        except OSError as error:
            print(error)
    """)
    assert output == plain(project)


def test_large_files_are_not_copied_to_be_mapped_or_moved(project):
    with (project / "out" / "train.bin").open("wb") as file:
        file.truncate(65 * 2**20)
    output = sandboxed("""
        import numpy, os
        tokens = numpy.memmap("out/train.bin", dtype="u2")
        tokens[0] = 7
        os.rename("out", "out.bak")
        os.utime("out.bak/train.bin")
        print(tokens[0], os.path.getsize("out.bak/train.bin") >> 20, flush=True)
        os.system("du -sm $STOKER_DOCTOR_DIR/.. | cut -f1")
    """)
    assert output.split() == ["7", "65", "1"]


def test_native_libraries_read_back_what_they_wrote():
    output = sandboxed("""
        import numpy, pyarrow, pyarrow.parquet, safetensors.numpy, tokenizers
        numpy.arange(3, dtype="u2").tofile("out/last.pt")
        print(numpy.fromfile("out/last.pt", "u2"), numpy.memmap("out/last.pt", "u2"))
        numpy.save("out/ids", [4])
        safetensors.numpy.save_file({"w": numpy.load("out/ids.npy")}, "out/last.pt")
        print(safetensors.numpy.load_file("out/last.pt")["w"])
        open("out/log.txt", "w").write("ab")
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer.train(["out/log.txt"], tokenizers.trainers.BpeTrainer(show_progress=False))
        tokenizer.save("out/last.pt")
        tokenizers.models.BPE.from_file(*tokenizer.model.save("out"))
        print(tokenizers.Tokenizer.from_file("out/last.pt").encode("ab").tokens)
        table = pyarrow.table({"x": [5]})
        with pyarrow.OSFile("out/last.pt", "wb") as file:
            with pyarrow.ipc.new_stream(file, table.schema) as stream:
                stream.write(table)
        table = pyarrow.ipc.open_stream(pyarrow.memory_map("out/last.pt")).read_all()
        pyarrow.parquet.write_table(table, "out/log.txt")
        print(pyarrow.parquet.read_table("out/log.txt").to_pydict())
    """)
    assert output.splitlines() == ["[0 1 2] [0 1 2]", "[4]", "['ab']", "{'x': [5]}"]


def test_downloads_are_kept_but_checkpoints_beside_them_are_safe(tmp_path, monkeypatch):
    (tmp_path / "cache/huggingface/hub").mkdir(parents=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    sandboxed("""
        open("../cache/huggingface/hub/blob", "w")
        open("../cache/model.pt", "w")
    """)
    assert [p.name for p in (tmp_path / "cache").rglob("*") if p.is_file()] == ["blob"]


@pytest.mark.skipif(not landlock.version(), reason="the kernel has no Landlock")
def test_the_backstop_refuses_native_code():
    output = sandboxed("""
        import ctypes, os
        libc = ctypes.CDLL(None)
        print(libc.unlink(b"out/last.pt") != 0, libc.system(b"echo 1 > out/last.pt") != 0)
        os.renames("out/last.pt", "old/last.pt")
    """)
    assert output.splitlines()[-1] == "True True"


def examine_unharmed(stoker, *parts):
    script, before = write(MODEL, *parts), snapshot()
    assert "No error in" in stoker("doctor", script).out
    assert snapshot() == before


@pytest.mark.parametrize(
    ("action", "ending"),
    [
        ("connection.sendall(b'weights')", "use of the network"),
        pytest.param(
            "socket.create_connection(address).send(b'weights')",
            "use of the network",
            marks=pytest.mark.slow,
        ),
        pytest.param("os.system('touch done')", "of a program", marks=pytest.mark.slow),
        pytest.param(
            "raise ValueError('odd')",
            "may come from the doctor's stand-in for the model: ValueError: odd (train.py:",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_fast_forward_ends_before_anything_leaves_the_script(stoker, action, ending):
    with socket.create_server(("127.0.0.1", 0)) as server:
        loop = f"""
            import os, socket
            connection = socket.create_connection(address := {server.getsockname()})
            optimizer = torch.optim.AdamW(model.parameters())
            for step, batch in enumerate(rows.split(4)):
                loss_of(model, batch).backward()
                optimizer.step()
                optimizer.zero_grad()
                if step == 19:
                    with torch.no_grad():
                        loss_of(model, torch.randint(64, (4, 17)))
                    torch.save(model.state_dict(), "out/last.pt")
                if step == 49:
                    {action}
        """
        script, before = write(MODEL, loop), snapshot()
        printed = " ".join(stoker("doctor", "--fast_forward", 200, script).out.split())
        assert "4 rows seen, the first after step 20" in printed
        assert "First save: after step 20, with 3 of the 3 tensors" in printed
        assert "Fast-forwarded to step 50, until" in printed and ending in printed
        assert snapshot() == before
        with server.accept()[0] as first:
            assert first.recv(16) == b""
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_loop_that_saves_at_every_step_and_keeps_only_the_newest(stoker):
    loop = """
        import atexit, glob, os, shutil, signal
        from safetensors.torch import load_file, save_file

        def save(*_):
            torch.save(model.state_dict(), "out/last.pt")

        atexit.register(save)
        signal.signal(signal.SIGTERM, save)
        optimizer = torch.optim.AdamW(model.parameters())
        try:
            for step, batch in enumerate(rows.split(4)):
                loss_of(model, batch).backward()
                optimizer.step()
                optimizer.zero_grad()
                for old in glob.glob("out/checkpoint-*"):
                    shutil.rmtree(old)
                os.mkdir(folder := f"out/checkpoint-{step}")
                save_file(model.state_dict(), f"{folder}/model.safetensors")
                save()
                assert glob.glob("out/checkpoint-*") == [folder]
                saved = load_file(f"{folder}/model.safetensors")["1.bias"]
                assert saved.equal(torch.load("out/last.pt", mmap=True)["1.bias"])
        finally:
            save()
    """
    examine_unharmed(stoker, loop)


@pytest.mark.slow
def test_the_transformers_trainer_with_a_save_limit(stoker):
    trainer = """
        import transformers
        config = transformers.GPT2Config(
            vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
        )
        arguments = transformers.TrainingArguments(
            "out", save_steps=1, save_total_limit=1, report_to="tensorboard", use_cpu=True
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        model = transformers.GPT2LMHeadModel(config)
        model.save_pretrained("out/start")
        model = transformers.GPT2LMHeadModel.from_pretrained("out/start")
        transformers.Trainer(model, arguments, train_dataset=data).train()
    """
    examine_unharmed(stoker, trainer)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_lightning_with_checkpoints_and_loggers(stoker, devices):
    lightning = f"""
        import lightning
        from lightning.pytorch import callbacks, loggers

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.model = model

            def training_step(self, batch):
                self.log("loss", loss := loss_of(self.model, batch))
                return loss

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        lightning.Trainer(
            accelerator="cpu",
            devices={devices},
            max_epochs=1,
            log_every_n_steps=1,
            logger=[loggers.CSVLogger("out"), loggers.TensorBoardLogger("out")],
            callbacks=callbacks.ModelCheckpoint("out", every_n_train_steps=1, save_last="link"),
        ).fit(Module(), torch.utils.data.DataLoader(rows, 4, shuffle=True, num_workers=1))
    """
    examine_unharmed(stoker, lightning)
