"""What the cases found: on disk and on the terminal, as each one ends."""

import json

from benchmarks.gpu.table import table

FAILURES = ("failed", "timed out")
TAIL_LINES = 40


class Results:
    """The logs share one file, since some hosts hand back only a few."""

    def __init__(self, folder, keep=False):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.file, self.logs = folder, folder / "results.json", folder / "cases.log"
        self.cases = json.loads(self.file.read_text()) if keep and self.file.exists() else {}
        if not keep:
            self.logs.write_text("")

    def expect(self, names):
        self.cases = {name: self.cases.get(name, {"status": "not run"}) for name in names}
        self.write()

    def with_status(self, *statuses):
        return [name for name, result in self.cases.items() if result["status"] in statuses]

    def remaining(self):
        return self.with_status("not run", "unfinished")

    def live_log(self, name):
        return self.folder / f"{name}.running.log"

    def add(self, name, result):
        self.cases[name] = result
        log = self.live_log(name).read_text("utf-8", "replace")
        title = f"{name}: {result['status']} after {result['seconds']:.0f} s"
        with self.logs.open("a", encoding="utf-8") as logs:
            logs.write(f"===== {title} =====\n{log}\n")
        self.live_log(name).unlink()
        self.write()
        print(title)
        if result["status"] in FAILURES:
            print(*(f"    {line[:300]}" for line in log.splitlines()[-TAIL_LINES:]), sep="\n")

    def write(self):
        texts = {
            self.file: json.dumps(self.cases, indent=1),
            self.folder / "table.md": table(self.cases),
        }
        for path, text in texts.items():
            (partial := path.with_suffix(".partial")).write_text(text + "\n", "utf-8")
            partial.replace(path)
