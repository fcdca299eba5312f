"""All that a model is made from, so that no command that reads it writes over any of it."""

from pathlib import Path

from stoker import files
from stoker.checkpoint.checkpoints import STATE_FILE
from stoker.outputs import inputs_of
from stoker.trainer.run_folder import RunFolder


def model_inputs(source: str) -> dict[str, list[str]]:
    """A run needs its base and its data to resume, and adapters need their base to load."""
    path = Path(source).expanduser()
    run = RunFolder(path.resolve().parents[1] if (path / STATE_FILE).is_file() else path)
    inputs, bases = {"the model": [source]}, [path]
    if run.exists():
        named = inputs_of(run.settings().flat())
        named["model.init_from"] = [
            *named.get("model.init_from", []),
            run.origin().get("source", ""),
        ]
        for name, paths in named.items():
            inputs[f"the run's {name}"] = [run.locate(each) for each in paths if each]
        bases = [Path(each) for each in inputs["the run's model.init_from"]]
    inputs["the adapters' base"] = [base for folder in bases for base in _adapted_bases(folder)]
    return inputs


def _adapted_bases(folder: Path) -> list[str]:
    """Every place that the base of PEFT's adapters may be read from."""
    if not (config := folder / "adapter_config.json").is_file():
        return []
    name = files.read_json(config).get("base_model_name_or_path")
    return [str(place / name) for place in (Path(), *folder.resolve().parents) if name]
