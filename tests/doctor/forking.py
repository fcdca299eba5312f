"""Observes each script in a fork of this process, since importing the libraries takes longest.

python forking.py FOLDER SCRIPT[::FLAG]...    leaves FOLDER/<name and flag>/record-*.json
"""

import contextlib
import gc
import os
import runpy
import sys
import traceback
from pathlib import Path

os.environ.update(TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")

with contextlib.suppress(ImportError):
    import lightning  # noqa: F401
from transformers import GPT2LMHeadModel, LlamaForCausalLM, Trainer  # noqa: F401

from stoker.doctor.observe import examination, loops

# A number of steps, not of seconds, so that a busy machine sees the same.
examination.MAX_STEPS = int(os.environ["FAST_FORWARD_STEPS"])


def observe(script, flags, folder):
    folder.mkdir(parents=True)
    os.chdir(folder)
    os.setsid()
    sys.argv = [script, *flags]
    watching = examination.Examination(folder, {"fast_forward": 600})
    watching.sleep = lambda: os.killpg(0, 9)
    try:
        runpy.run_path(script, {"range": loops.Range}, "__main__")
    except Exception as error:
        sys.last_value, sys.last_traceback = error, error.__traceback__
        traceback.print_exc()
    watching.at_exit()


if __name__ == "__main__":
    import kit

    # The forks inherit the common data, and need not search or collect the libraries' objects.
    for make_data in (kit.packed, kit.documents, kit.preferences):
        make_data()
    gc.freeze()
    for script, *flags in (each.split("::") for each in sys.argv[2:]):
        if (child := os.fork()) == 0:
            observe(script, flags, Path(sys.argv[1], "".join([Path(script).stem, *flags])))
            os._exit(0)
        os.waitpid(child, 0)
